"""Each shipped config fits the hardware that it names, by the arithmetic of `specray inspect`."""

import json
import re
from pathlib import Path

import pytest
import yaml

from specray.config import ServeConfig
from specray.engine.sizing import size_drafter_caches
from specray.errors import ConfigError
from specray.inspection.footprint import Footprint
from specray.inspection.memory import GPU_BYTES, estimate_reports
from specray.protocol.caches import MemoryReport
from specray.resolve import resolve_with

ROOT = Path(__file__).parents[2]
FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("vocab_size", "tie_word_embeddings", "max_position_embeddings"),
)
# Their configs, and the billions of parameters that their cards give.
MODELS = {
    "Qwen3-8B": (("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False, 40960), 8.19),
    "Qwen3-0.6B": (("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True, 40960), 0.6),
    "Llama-3.3-70B": (("llama", 80, 8192, 28672, 64, 8, 128, 128256, False, 131072), 70.6),
    "Llama-3.2-1B": (("llama", 16, 2048, 8192, 32, 8, 64, 128256, True, 131072), 1.24),
    "SmolLM2-1.7B": (("llama", 24, 2048, 8192, 32, 32, 64, 49152, True, 8192), 1.71),
    "SmolLM2-135M": (("llama", 30, 576, 1536, 9, 3, 64, 49152, True, 8192), 0.135),
}
AWS_GPUS = {"g6e": 44 * 2**30, "g6": GPU_BYTES[24]}  # an L40S, and an L4
PROCESS_BYTES = 2.5e9  # an allowance for a node's Ray, a proxy, a Router and two workers


@pytest.fixture
def resolve(tmp_path):
    def save(repo):
        name = repo.split("/")[1].removesuffix("-Instruct")
        (folder := tmp_path / name).mkdir(exist_ok=True)
        content = dict(zip(FIELDS, MODELS[name][0], strict=True), torch_dtype="bfloat16")
        (folder / "config.json").write_text(json.dumps(content))
        return str(folder)

    def resolve(name, **changes):
        (application,) = read(f"deployments/{name}.yaml")["applications"]
        args = application["args"] | changes
        config = ServeConfig(**args | {x: save(args[x]) for x in ("model", "speculative_model")})
        sizes = config.tensor_parallel_size, config.num_replicas
        resolved, _ = resolve_with(lambda *sources: None, config, True, *sizes)
        for model in (resolved.target.model, resolved.draft.model):
            billions = MODELS[Path(model.name).name][1]
            assert model.num_parameters == pytest.approx(billions * 1e9, rel=0.01)
        return config, resolved

    return resolve


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


def named_gb(name):
    heading = (ROOT / "deployments" / f"{name}.yaml").read_text().splitlines()[0]
    return int(re.search(r"(\d+) GB", heading)[1])


def aws_gpu(node_type):
    nodes = read("cluster/aws.yaml")["available_node_types"]
    return AWS_GPUS[nodes[node_type]["node_config"]["InstanceType"].split(".")[0]]


def count_cache_tokens(config, resolved, gpu_bytes):
    sharing = [Footprint(resolved.target, 2, config.tensor_parallel_size)]
    sharing += [Footprint(resolved.draft, 2)] if config.draft_gpu == "shared" else []
    rank, *drafters = estimate_reports(gpu_bytes, *sharing)
    return resolved.size_caches([rank], drafters).num_tokens


def count_host_tokens(resolved, host_bytes):
    """Weights stay in 16 bits, and caches take 32."""
    workers = resolved.target, resolved.draft
    free = host_bytes - PROCESS_BYTES - sum(each.count_weight_bytes(2) for each in workers)
    rank, drafter = (
        MemoryReport("host", int(free * each.memory_fraction), 0, Footprint(each, 4).count_blocks())
        for each in workers
    )
    return resolved.size_caches([rank], [drafter]).num_tokens


def test_no_config_is_left_out():
    texts = {path.stem: path.read_text() for path in (ROOT / "deployments").glob("*.yaml")}
    served = {name for name, text in texts.items() if "import_path" in text}
    assert served == {"cpu", "gpu-shared", "gpu-70b"}


def test_the_shared_gpu_holds_both_models_and_a_useful_cache(resolve):
    smallest = GPU_BYTES[named_gb("gpu-shared")]
    assert count_cache_tokens(*resolve("gpu-shared"), smallest) >= 4096
    config, resolved = resolve("gpu-shared")
    assert count_cache_tokens(config, resolved, aws_gpu("gpu")) >= resolved.target.max_model_len
    with pytest.raises(ConfigError, match="GiB of memory are missing"):
        count_cache_tokens(*resolve("gpu-shared", max_num_seqs=256), smallest)


def test_the_70b_holds_several_whole_contexts_and_its_drafter_fits_a_small_gpu(resolve):
    config, resolved = resolve("gpu-70b")
    num_tokens = count_cache_tokens(config, resolved, GPU_BYTES[named_gb("gpu-70b")])
    assert num_tokens >= 10 * config.max_model_len
    (report,) = estimate_reports(aws_gpu("drafters"), Footprint(resolved.draft, 2))
    size = size_drafter_caches(report, [report], resolved.draft.limits, num_tokens)
    assert size.num_tokens == num_tokens


def test_the_cpu_replica_fits_the_memory_that_it_names_and_its_pod(resolve):
    (patch,) = read("k8s/overlays/cpu/kustomization.yaml")["patches"]
    (operation,) = yaml.safe_load(patch["patch"])
    pod_bytes = int(operation["value"]["limits"]["memory"].removesuffix("Gi")) * 2**30
    config, resolved = resolve("cpu")
    for host_bytes in (pod_bytes, named_gb("cpu") * 10**9):
        assert count_host_tokens(resolved, host_bytes) == config.kv_cache_tokens


def test_the_pods_disk_holds_any_shipped_pair(resolve):
    disk = read("k8s/base/model-cache.yaml")["spec"]["resources"]["requests"]["storage"]
    _, resolved = resolve("gpu-70b")
    num_parameters = resolved.target.model.num_parameters + resolved.draft.model.num_parameters
    assert 2 * num_parameters < int(disk.removesuffix("Gi")) * 2**30
