# Llama-3.3-70B on four GPUs of 80 GB, drafted by Llama-3.2-1B on a fifth. Both need HF_TOKEN.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
grpc_options:
  port: 9000
  grpc_servicer_functions: [specray.serve.proxy.add_servicers]
controller_options:
  runtime_env:
    env_vars:  # the proxies inherit these
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: specray.serve.proxy.prepare  # gRPC's TLS and size limit
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"  # Serve's 5 is too short for a busy node
logging_config:
  enable_access_log: false
applications:
  - name: specray
    import_path: specray.serve:build_app
    route_prefix: /
    args:
      model: meta-llama/Llama-3.3-70B-Instruct
      speculative_model: meta-llama/Llama-3.2-1B-Instruct
      device: cuda
      tensor_parallel_size: 4
      draft_gpu: own
      max_model_len: 32768
      recovery_timeout_s: 900  # a replacement has 140 GB to load
      # To put the drafter on a cheaper GPU:
      # target_labels: {ray.io/accelerator-type: H100}
      # draft_labels: {ray.io/accelerator-type: L4}
      wait_for_nodes: true  # on a cluster of fixed size, false gives an error that says what is missing
