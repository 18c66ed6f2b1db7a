"""The manifests. $KUBERAY_CRDS names a folder with KubeRay's ray.io_rayservices.yaml."""

import contextlib
import copy
import os
import secrets
import subprocess
from pathlib import Path

import httpx
import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _generate_available_node_types_from_ray_cr_spec,
)
from ray.serve.schema import ServeDeploySchema

from cluster.local import free_ports
from specray.config import ServeConfig
from tests.support.autoscaler import nodes_started
from tests.support.marks import need
from tests.support.server import wait_for

ROOT = Path(__file__).parents[2]
CONFIGS = {"cpu": "cpu.yaml", "gpu": "gpu-shared.yaml"}  # by overlay
# The Prometheus operator's own definition is not at hand, so the server checks only a PodMonitor's
# metadata.
POD_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: PodMonitor, plural: podmonitors}
  scope: Namespaced
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


@pytest.fixture(scope="module", params=CONFIGS)
def overlay(request):
    need("kustomize")
    text = subprocess.check_output(["kustomize", "build", ROOT / "k8s/overlays" / request.param])
    return {"name": request.param} | {each["kind"]: each for each in yaml.safe_load_all(text)}


@pytest.fixture(scope="module")
def crd():
    if not os.environ.get("KUBERAY_CRDS"):
        pytest.skip("needs KUBERAY_CRDS, a folder with KubeRay's definitions")
    path = Path(os.environ["KUBERAY_CRDS"], "ray.io_rayservices.yaml")
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@pytest.fixture(scope="module")
def api_server(tmp_path_factory, crd):
    need("etcd", "kube-apiserver", "openssl")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    client_url, peer_url, url = (f"127.0.0.1:{port}" for port in free_ports(3))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    commands = [
        f"etcd --unsafe-no-fsync --listen-peer-urls=http://{peer_url} "
        f"--listen-client-urls=http://{client_url} --advertise-client-urls=http://{client_url}",
        f"kube-apiserver --etcd-servers=http://{client_url} --secure-port={url.split(':')[1]} "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--cert-dir=. --token-auth-file=tokens --service-account-issuer=tests "
        "--service-account-key-file=key --service-account-signing-key-file=key "
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    headers = {"Authorization": f"Bearer {token}"}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        api = httpx.Client(base_url=f"https://{url}", headers=headers, verify=False, timeout=60)
        stack.enter_context(api)

        def has(path):
            with contextlib.suppress(httpx.TransportError):
                return api.get(path).is_success

        wait_for(lambda: has("/api/v1/namespaces/default"), 120, "the API server", pause=0.3)
        for definition in (crd, yaml.safe_load(POD_MONITORS)):
            definitions, spec = (
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                definition["spec"],
            )
            api.post(definitions, json=definition).raise_for_status()
            path = f"/apis/{spec['group']}/v1/{spec['names']['plural']}"
            wait_for(lambda path=path: has(path), 60, path, pause=0.3)
        yield api


def submit(api, manifest):
    version, kind = manifest["apiVersion"], manifest["kind"].lower()
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/default/{plural}"
    return api.post(path, json=manifest, params={"dryRun": "All", "fieldValidation": "Strict"})


def closed(schema):
    """Kubernetes drops a field that its schema does not know; here that is an error."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if isinstance(schema.get("properties"), dict) else {}
    return strict | {key: closed(value) for key, value in schema.items()}


def pods(overlay):
    config = overlay["RayService"]["spec"]["rayClusterConfig"]
    return [group["template"] for group in (config["headGroupSpec"], *config["workerGroupSpecs"])]


def misspelt(overlay):
    wrong = copy.deepcopy(overlay)
    container = pods(wrong)[1]["spec"]["containers"][0]
    container["readynessProbe"] = container.pop("readinessProbe")
    return wrong["RayService"]


@pytest.mark.parametrize("name", [*CONFIGS.values(), "gpu-70b.yaml"])
def test_a_serve_config_is_valid_to_ray_and_to_specray(name):
    config = yaml.safe_load((ROOT / "deployments" / name).read_text())
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert set(config) <= set(ServeDeploySchema.model_fields)
    assert ServeConfig(**application.args).speculative_model


def test_an_overlay_holds_the_shipped_serve_config(overlay):
    shipped = (ROOT / "deployments" / CONFIGS[overlay["name"]]).read_text()
    assert overlay["RayService"]["spec"]["serveConfigV2"] == shipped
    assert "ConfigMap" not in overlay


def test_an_overlay_fits_kuberays_schema_and_a_misspelt_field_does_not(overlay, crd):
    (version,) = (each for each in crd["spec"]["versions"] if each["name"] == "v1")
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(overlay["RayService"])
    with pytest.raises(jsonschema.ValidationError, match="readynessProbe"):
        validator.validate(misspelt(overlay))


def test_kubernetes_accepts_an_overlay_and_refuses_a_misspelt_field(overlay, api_server):
    for kind in ("RayService", "PersistentVolumeClaim", "NetworkPolicy", "PodMonitor"):
        reply = submit(api_server, overlay[kind])
        assert reply.status_code == 201, reply.text
    reply = submit(api_server, misspelt(overlay))
    assert reply.status_code == 400
    assert "readynessProbe" in reply.text


def test_both_protocols_reach_the_serve_service_and_nothing_else_is_exposed(overlay):
    config = yaml.safe_load(overlay["RayService"]["spec"]["serveConfigV2"])
    serving = {
        "serve": config["http_options"]["port"],
        "serve-grpc": config["grpc_options"]["port"],
    }
    policy = overlay["NetworkPolicy"]["spec"]
    for pod in pods(overlay):
        ports = {
            port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]
        }
        assert serving.items() <= ports.items()
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (public,) = (rule for rule in policy["ingress"] if "from" not in rule)
    assert [port["port"] for port in public["ports"]] == list(serving.values())


def test_a_worker_is_ready_only_with_a_proxy_and_has_room_for_a_whole_replica(overlay):
    config = yaml.safe_load(overlay["RayService"]["spec"]["serveConfigV2"])
    settings, (container,) = (
        ServeConfig(**config["applications"][0]["args"]),
        pods(overlay)[1]["spec"]["containers"],
    )
    assert config["proxy_location"] == "EveryNode"
    assert container["readinessProbe"]["httpGet"] == {"path": "/-/healthz", "port": "serve"}
    assert container["livenessProbe"]["httpGet"]["port"] != "serve"
    limits = container["resources"]["limits"]
    assert int(limits["cpu"]) > 2 * (settings.cpus_per_worker or 0)
    assert int(limits.get("nvidia.com/gpu", 0)) == (settings.device == "cuda")


def test_pods_have_shared_memory_and_time_to_drain(overlay):
    spec = overlay["RayService"]["spec"]
    drain_s = ServeConfig(
        **yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]
    ).drain_timeout_s
    assert spec["rayClusterDeletionDelaySeconds"] > drain_s
    for pod in (template["spec"] for template in pods(overlay)):
        assert pod["terminationGracePeriodSeconds"] > drain_s
        assert pod["securityContext"]["runAsNonRoot"]
        mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
        assert {"name": mounts["/dev/shm"], "emptyDir": {"medium": "Memory"}} in pod["volumes"]


def test_every_selector_finds_its_pods(overlay):
    """KubeRay's labels and the head Service's selector are from its pod.go and service.go."""
    own = {"app.kubernetes.io/name": "kuberay", "app.kubernetes.io/created-by": "kuberay-operator"}
    kinds = ["head"] + ["worker"] * (len(pods(overlay)) - 1)
    labels = [
        own | pod["metadata"]["labels"] | {"ray.io/node-type": kind}
        for pod, kind in zip(pods(overlay), kinds, strict=True)
    ]

    def selected(selector):
        return [each["ray.io/node-type"] for each in labels if selector.items() <= each.items()]

    assert selected(own | {"ray.io/node-type": "head"}) == ["head"]
    assert selected(overlay["PodMonitor"]["spec"]["selector"]["matchLabels"]) == ["head"]
    policy = overlay["NetworkPolicy"]["spec"]
    (among_pods,) = (rule for rule in policy["ingress"] if "ports" not in rule)
    for peer in (policy, *among_pods["from"]):
        assert selected(peer["podSelector"]["matchLabels"]) == kinds


def test_each_node_compiles_into_its_own_folder_of_the_model_cache(overlay):
    for pod in pods(overlay):
        (container,) = pod["spec"]["containers"]
        mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
        env = {each["name"]: each for each in container["env"]}
        assert env["TRITON_CACHE_DIR"]["value"] == f"{mounts['models']}/triton/$(NODE_NAME)"
        assert env["NODE_NAME"]["valueFrom"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}
        # Kubernetes expands only the variables that come earlier.
        assert list(env).index("NODE_NAME") < list(env).index("TRITON_CACHE_DIR")


@pytest.mark.parametrize("overlay", ["gpu"], indirect=True)
def test_the_autoscaler_starts_a_drafters_pod_for_drafters_alone(overlay):
    spec = overlay["RayService"]["spec"]["rayClusterConfig"]
    node_types = _generate_available_node_types_from_ray_cr_spec(spec)
    assert node_types["drafters"]["min_workers"] == 0
    assert nodes_started(node_types) == ({"replicas": 1}, {"drafters": 1})
    assert nodes_started(node_types, tensor_parallel_size=2)[0] == {"replicas": 2}
    node_types["drafters"]["labels"] = {}
    assert nodes_started(node_types)[0] == {"drafters": 1}  # Ray prefers the smaller pod
