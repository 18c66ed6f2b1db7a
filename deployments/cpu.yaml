# SmolLM2-1.7B, drafted by the 135M, on CPUs. A replica needs 9 cores and 16 GB.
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
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      speculative_model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      cpus_per_worker: 4
      kv_cache_tokens: 8192  # 3.6 GB; caches may take half of the memory that the weights leave
      max_replicas: 4
      wait_for_nodes: true  # on a cluster of fixed size, false gives an error that says what is missing
