"""The flags of `vllm serve` that are no setting here, from vLLM 0.36 and common in older releases.

A plain name is a switch, which also has a --no- form. One that ends in `=` takes a value, and one
that ends in `=...` takes several. `flag.key` is a key of that flag's JSON.
"""

from typing import NamedTuple


class Rule(NamedTuple):
    reason: str  # why the flag changes nothing; if it can be refused, also what to do instead
    harmless: tuple[object, ...] | None  # the values that are not refused; None for all
    takes: str  # "", "=" or "=..."


RULES: dict[str, Rule] = {}  # by the name with underscores


def _ignore(reason: str, flags: str, prefix: str = "") -> None:
    _add(reason, [prefix + flag for flag in flags.split()], None)


def _refuse(reason: str, flags: str, *unless: object) -> None:
    """False and 0 ask for nothing, so they are never refused."""
    _add(reason, flags.split(), (False, *unless))


def _add(reason: str, flags: list[str], harmless: tuple[object, ...] | None) -> None:
    for flag in flags:
        name, equals, dots = flag.partition("=")
        RULES[name.replace("-", "_")] = Rule(reason, harmless, equals + dots)


_ignore("specray never runs a model's own code", "trust-remote-code code-revision=")
_ignore(
    "tool calls and reasoning are always parsed, in the format that the chat template has",
    "enable-auto-tool-choice enable-reasoning chat-template-content-format=",
)
_ignore("every reply has that", "enable-prompt-tokens-details enable-request-id-headers")
_ignore("/metrics and /status are always served", "disable-log-stats enable-server-load-tracking")
_ignore("/openapi.json is always served", "disable-fastapi-docs enable-offline-docs")
_ignore("long prompts are always computed in chunks", "enable-chunked-prefill")
_ignore("a preempted request is computed again, not swapped out", "swap-space= preemption-mode=")
_ignore("an FP8 cache is not scaled", "calculate-kv-scales")
_ignore(
    "llguidance enforces every output format",
    "guided-decoding-backend= structured-outputs-config.backend=",
)
_ignore(
    "specray has its own log, which never holds a prompt or an answer; see --log-requests",
    """uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= log-level=
    logging-config= log-config-file= max-log-len= enable-log-outputs enable-log-deltas
    log-error-stack aggregate-engine-logging enable-logging-iteration-details use-tqdm-on-load""",
)
_ignore(
    "specray's metrics and spans are a fixed set",
    """show-hidden-metrics-for-version= collect-detailed-traces=... kv-cache-metrics
    kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics
    per-request-spec-decode-metrics= enable-layerwise-nvtx-tracing jit-monitor-mode=
    jit-monitor-verbose""",
)
_ignore(
    "specray reads config.json, the tokenizer's files and model*.safetensors in its own way",
    """tokenizer-mode= config-format= model-impl= model-loader-extra-config= ignore-patterns=...
    safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
    release-weight-page-cache pt-load-map-location= shuffle-safetensors-files
    max-parallel-loading-workers= allow-deprecated-quantization""",
)
_ignore(
    "specray serves text only",
    """language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains=...
    media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
    mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
    mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
    mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=
    mm-encoder-fp8-scale-save-every-wrap interleave-mm-strings skip-mm-profiling mm-tensor-ipc=
    video-pruning-rate= video-pruning-method= mm-processor-device= mm-ipc-gpu-memory-gb=
    mm-device-do-normalize mm-tensor-refs-config= disable-chunked-mm-input encoder-cache-size=
    disable-mm-preprocessor-cache trust-request-mm-kwargs""",
)
_ignore(
    "Ray starts, connects and watches the processes",
    """distributed-executor-backend= master-addr= master-port= distributed-timeout-seconds=
    cpu-distributed-timeout-seconds= data-parallel-backend= data-parallel-address=
    data-parallel-rpc-port= data-parallel-coordinator-startup-timeout-seconds= api-server-count=
    data-parallel-supervisor-port= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
    dp-supervisor-probe-failure-threshold= disable-frontend-multiprocessing renderer-num-workers=
    enable-fault-tolerance fault-tolerance-config= watchdog-config= numa-bind numa-bind-nodes=...
    numa-bind-cpus=... fail-on-environ-validation""",
)
_ignore(
    "it tunes how vLLM shares out a model, and here the ranks of --tensor-parallel-size do that",
    """enable-expert-parallel enable-eplb eplb-config= expert-placement-strategy= enable-hc-sp
    enable-ep-weight-filter all2all-backend= all2all-timeout-seconds= enable-dbo dbo-schedule=
    dbo-decode-token-threshold= dbo-prefill-token-threshold= ubatch-size= dp-sync-interval=
    disable-nccl-for-dp-synchronization disable-custom-all-reduce enable-batch-sharded-sampling
    enable-shm-tensor-arena dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size=
    cp-kv-cache-interleave-size= pp-microbatch-min-tokens=""",
)
_ignore(
    "it tunes vLLM's kernels and graphs, and specray has its own",
    """compilation-config= optimization-level= performance-mode= kernel-config= attention-config=
    attention-backend= moe-backend= linear-backend= sparse-indexer-topk-backend= ir-op-priority=
    cudagraph-capture-sizes=... cuda-graph-sizes=... max-cudagraph-capture-size= monokernel
    max-seq-len-to-capture= enable-flashinfer-autotune disable-cascade-attn use-fp64-gumbel
    mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend=
    kda-prefill-backend= kda-decode-backend= enable-cumem-allocator enable-flash-late-interaction
    """,
)
_ignore(
    "it tunes vLLM's scheduler and cache, and specray has its own",
    """async-scheduling async-scheduling-depth= num-scheduler-steps= use-v2-block-manager
    stream-interval= max-num-scheduled-tokens= max-num-partial-prefills= max-long-partial-prefills=
    long-prefill-token-threshold= long-prefill-token-threshold-adaptive scheduler-reserve-full-isl
    watermark= prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight=
    prefill-hold-max-wait= cache-aware-admission-window= cache-aware-admission-threshold=
    disable-hybrid-kv-cache-manager enable-extensible-kv-cache prefix-caching-hash-algo=
    prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill swa-bounded-replay
    mamba-cache-mode= mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= use-replayssm
    replayssm-buffer-len= enable-mamba-shared-prefix-checkpoint mamba-cache-philox-rounds=
    enable-mamba-cache-stochastic-rounding""",
)
_DRAFTING = "it tunes vLLM's drafting, which specray does in its own way"
_ignore(
    _DRAFTING,
    """ngram-prompt-lookup-max= ngram-prompt-lookup-min= speculative-draft-tensor-parallel-size=
    speculative-disable-by-batch-size=""",
)
_ignore(
    _DRAFTING,
    """prompt_lookup_max prompt_lookup_min draft_tensor_parallel_size enforce_eager moe_backend
    draft_decode_context_parallel_size draft_enable_eplb attention_backend kv_cache_dtype
    max_model_len code_revision index_share_for_mtp_iteration parallel_drafting dspark_draft_topk
    draft_lm_head_quantization use_local_argmax_reduction disable_by_batch_size draft_sample_method
    disable_padded_drafter_batch num_speculative_tokens_per_batch_size speculative_token_tree
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests draft_temperature_scale
    suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
    enable_adaptive_verification""",
    prefix="speculative_config.",
)

_refuse(
    "a replica's layers and context are not split; use --tensor-parallel-size for more GPUs",
    "pipeline-parallel-size= decode-context-parallel-size= prefill-context-parallel-size=",
    1,
)
_NODES = "one server spans the nodes of a Ray cluster; use --ray-address and --num-replicas"
_refuse(_NODES, "nnodes=", 1)
_refuse(
    _NODES,
    """node-rank= headless headless-client-handshake-address= data-parallel-rank=
    data-parallel-start-rank= data-parallel-size-local= data-parallel-hybrid-lb
    data-parallel-external-lb data-parallel-multi-port-external-lb""",
)
_refuse("scale with --max-replicas", "enable-elastic-ep elastic-ep-max-dp-size=")
_refuse("choose GPUs with CUDA_VISIBLE_DEVICES", "device-ids=...")
_refuse(
    "adapters are not loaded; merge one into the weights, and serve the result",
    """enable-lora lora-modules=... max-loras= max-lora-rank= max-expert-lora-rank= lora-dtype=
    lora-split-k-reduction= enable-tower-connector-lora max-cpu-loras= fully-sharded-loras
    lora-target-modules=... enable-lora-embedding-modules default-mm-loras= specialize-active-lora
    enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels=""",
)
_refuse(
    "weights stay on their device; to make them fit, use --quantization or --tensor-parallel-size",
    """cpu-offload-gb= cpu-offload-params=... offload-backend= offload-group-size=
    offload-num-in-group= offload-prefetch-step= offload-params=...""",
)
_refuse(
    "each replica keeps its KV cache to itself, on its device; size it with --kv-cache-tokens",
    """kv-cache-memory-bytes= num-gpu-blocks-override= kv-offloading-size= kv-offloading-backend=
    kv-transfer-config= kv-events-config= max-num-inflight-kv-loads= max-async-kv-loads-per-step=
    ec-events-config= ec-transfer-config= ec-manager-config=""",
)
_refuse("--kv-cache-dtype applies to all layers", "kv-cache-dtype-skip-layers=...")
_refuse(
    "limit the load with --max-num-seqs and --max-queued-requests",
    "max-num-active-seqs= max-num-queued-reqs= max-num-queued-tokens=",
)
_refuse("requests have no priorities; give urgent ones a server", "scheduling-policy=", "fcfs")
_refuse(
    "a model is served as its config.json has it; edit that in a copy of the model's folder",
    "hf-overrides= hf-config-path= rope-scaling= rope-theta= disable-sliding-window",
)
_refuse("use --quantization, or a quantized checkpoint", "quantization-config=")
_refuse(
    "the weights are read from model*.safetensors; give a folder or a hub name that has those",
    "load-format=",
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral"),
)
_refuse("the hub's token is read from HF_TOKEN, or from `hf auth login`", "hf-token=", True)
_refuse(
    "only the target has a revision; download the other files, and give their folder",
    "tokenizer-revision= speculative-config.revision= speculative-config.subfolder=",
)
_refuse(
    "specray only generates text from text or token ids; keep vLLM for anything else",
    """task= runner= convert= pooler-config= enable-prompt-embeds enable-mm-embeds mm-encoder-only
    diffusion-config= engram-config= skip-tokenizer-init tokens-only enable-scale-out
    cohere-is-reasoning-model cohere-format= tool-server= watermark-config=""",
    *("auto", "generate", "none"),
)
_refuse(
    "drafts are verified exactly; choose the rule with --acceptance",
    "speculative-config.rejection_sample_method=",
    *("standard", "block"),
)
_refuse("a request gets the raw logprobs of up to 20 tokens", "max-logprobs=", 20)
_refuse("a request gets the raw logprobs of up to 20 tokens", "logprobs-mode=", "raw_logprobs")
_refuse("set the template with --chat-template", "trust-request-chat-template")
_refuse("ban tokens with each request's logit_bias", "masked-token-ids=...")
_refuse("let each request set stream_options.include_usage", "enable-force-include-usage")
_refuse(
    "requests and replies have the one form that docs/api.md gives; leave the flag out",
    """response-role= return-tokens-as-token-ids exclude-tools-when-tool-choice-none
    tool-strict-level= reasoning-config= reasoning-effort-map= anthropic-disabled-thinking-effort=
    enable-per-request-metrics enable-prompt-token-ids enable-tokenizer-info-endpoint
    sse-keep-alive-interval= fingerprint-mode= fingerprint-value= max-tokenize-tokens=
    enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config=""",
    "assistant",
)
_refuse(
    "specray loads no plug-ins; leave the flag out",
    """logits-processors=... io-processor-plugin= tool-parser-plugin= reasoning-parser-plugin=
    model-class-overrides= worker-cls= worker-extension-cls= scheduler-cls= additional-config=
    endpoint-plugin-stop-timeout= profiler-config= ray-workers-use-nsight""",
)
_refuse(
    "the weights stay loaded until the server stops; restart it to free or to change them",
    """enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph enable-nccl-comm-suspend
    sleep-preserve-parameter-names=... checkpoint-prepare-on-startup weight-transfer-config=
    model-share-config=""",
)
_refuse("gRPC is always served beside HTTP, on --grpc-port", "grpc")
_refuse("of CORS, only --allowed-origins can be set", "allow-credentials")
_refuse("of CORS, only --allowed-origins can be set", "allowed-methods= allowed-headers=", ["*"])
_refuse(
    "that is left to a reverse proxy in front of the server",
    """uds= root-path= middleware= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh
    h11-max-incomplete-event-size= h11-max-header-count=""",
)
