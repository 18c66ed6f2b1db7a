# For `ray up`: a small head, and GPU workers that come and go with the replicas.
cluster_name: specray
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300}
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {}  # found on the machine
    node_config:
      InstanceType: g6e.2xlarge  # one L40S, for deployments/gpu-shared.yaml
      BlockDeviceMappings: *disk

docker:
  image: specray:0.1.0  # where you pushed the image of cluster/Dockerfile
  container_name: specray
  run_options: [--shm-size=8g, --volume=specray-models:/models]

# Make it with `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands: []  # the image has it all
head_setup_commands: [pip install --user boto3]
head_start_ray_commands:
  # The head holds the Gateway, and no model.
  - ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
