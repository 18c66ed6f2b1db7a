# Qwen3-8B and its 0.6B drafter on one GPU of 24 GB or more, for each replica.
# Beside their weights, the smallest such GPU caches about 5,000 tokens, and an L40S 90,000.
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
      model: Qwen/Qwen3-8B
      speculative_model: Qwen/Qwen3-0.6B
      device: cuda
      draft_gpu: shared
      max_num_seqs: 64  # with 256, their logits would leave the smallest GPU no cache
      gpu_memory_utilization: 0.95
      max_replicas: 4
      wait_for_nodes: true  # on a cluster of fixed size, false gives an error that says what is missing
