"""The image and the configs for `ray up`. These read files, and run none of their commands."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.command_runner import DockerCommandRunner
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.autoscaler import nodes_started

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", "")


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.M)


ENV = dict(pair.split("=", 1) for line in instructions("ENV") for pair in shlex.split(line))
RUN = [shlex.split(each) for line in instructions("RUN") for each in line.split("&&")]


def load(name):
    return prepare_config(yaml.safe_load((ROOT / "cluster" / name).read_text()))  # adds defaults


@pytest.fixture(params=["aws.yaml", "machines.yaml"])
def config(request):
    return load(request.param)


def docker_run(config):
    """The arguments with which the launcher would start the image, from a mock of its ssh."""
    sent = []

    def answer(command, **_):
        sent.append(command)
        if ".Config.Env" in command:
            return json.dumps([f"{name}={value}" for name, value in ENV.items()]).encode()
        return b"docker"

    runner = DockerCommandRunner.__new__(DockerCommandRunner)
    runner.ssh_command_runner = SimpleNamespace(run=answer, ssh_user="user", cluster_name="specray")
    runner.docker_config, runner.docker_cmd = config["docker"], "docker"
    runner.container_name, runner.initialized = config["docker"]["container_name"], False
    runner.run_init(as_head=False, file_mounts=config["file_mounts"], sync_run_yet=True)
    (command,) = (each for each in sent if each.startswith("docker run"))
    return shlex.split(command)


def test_a_launcher_config_fits_rays_schema(config):
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"max_wrokers": 1})


def test_the_token_is_mounted_in_the_home_of_the_images_user(config):
    (useradd,) = (command for command in RUN if command[0] == "useradd")
    assert instructions("USER") == [useradd[useradd.index("--uid") + 1]]
    arguments = docker_run(config)
    _, destination = arguments[arguments.index("-v") + 1].split(":")
    assert destination == f"/home/{useradd[-1]}/.ray/auth_token"


def test_the_image_finds_the_hosts_driver():
    assert ENV["NVIDIA_VISIBLE_DEVICES"] == "all"
    # CUDA, and the NVML by which Ray counts GPUs
    assert {"compute", "utility"} <= set(ENV["NVIDIA_DRIVER_CAPABILITIES"].split(","))
    assert "/usr/local/nvidia/lib64" in ENV["LD_LIBRARY_PATH"].split(":")  # GKE's


def test_triton_has_a_compiler_and_a_cache_that_it_can_write_and_keep(config):
    (packages,) = (command for command in RUN if command[:2] == ["apt-get", "install"])
    assert {"gcc", "libc6-dev"} <= set(packages)
    volume = str(Path(ENV["TRITON_CACHE_DIR"]).parent)
    assert ["install", "--directory", "--owner", "specray", volume] in RUN
    assert f"--volume=specray-models:{volume}" in docker_run(config)


@pytest.mark.parametrize("kind", ["head", "worker"])
def test_a_node_ends_its_earlier_ray_before_it_starts_one(config, kind):
    commands = config[f"{kind}_start_ray_commands"]
    assert [shlex.split(each)[:2] for each in commands] == [["ray", "stop"], ["ray", "start"]]


def test_on_aws_the_autoscaler_starts_a_drafters_machine_for_drafters_alone():
    node_types = load("aws.yaml")["available_node_types"]
    published = {  # the launcher asks AWS for these
        "m7i.xlarge": {"CPU": 4},
        "g6e.2xlarge": {"CPU": 8, "GPU": 1},
        "g6.xlarge": {"CPU": 4, "GPU": 1},
    }
    for each in node_types.values():
        each["resources"] = published[each["node_config"]["InstanceType"]] | each["resources"]
    assert node_types["head"]["resources"]["CPU"] == 0
    assert nodes_started(node_types) == ({"gpu": 1}, {"drafters": 1})
    del node_types["drafters"]["labels"]
    assert nodes_started(node_types)[0] == {"drafters": 1}  # Ray prefers the smaller machine


def test_the_docs_leave_the_address_of_rays_api_to_the_environment():
    """`python -m cluster.local` draws its port, and a flag would override what it exports."""
    commands = re.findall(r"^serve .*", (ROOT / "docs/deploy.md").read_text(), re.M)
    assert commands
    assert [each for each in commands if {"-a", "--address"} & set(re.split("[ =]", each))] == []
