# For `ray up`: a small head, and GPU workers that come and go with the replicas.
cluster_name: specray
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # or the launcher puts the machine's count in place of --num-cpus
    node_config:
      InstanceType: m7i.xlarge
      # One with Docker and an NVIDIA driver of 580 or later, which Ray's default lacks. This prints one:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image YOUR_AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300}
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {}  # found on the machine
    node_config:
      InstanceType: g6e.2xlarge  # one L40S, for deployments/gpu-shared.yaml
      ImageId: *image
      BlockDeviceMappings: *disk
  drafters:  # started only for drafters with a GPU of their own
    min_workers: 0
    max_workers: 4
    labels: {specray/role: draft}  # keeps ranks away
    resources: {}
    node_config:
      InstanceType: g6.xlarge  # one L4
      ImageId: *image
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
# `ray up` and the autoscaler also run these on a node whose Ray is still running.
head_start_ray_commands:
  - ray stop
  # The head holds the Gateway, and no model.
  - >-
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
