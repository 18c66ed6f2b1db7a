version: v2
modules:
  - path: specray/api/proto
lint:
  use:
    - STANDARD
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    # The file lies in the Python package that ships it.
    - PACKAGE_DIRECTORY_MATCH
    # The service is specray.v1.Inference, and its two ways to generate share their messages.
    - SERVICE_SUFFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
