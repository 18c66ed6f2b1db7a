# For `ray up`: machines of your own, each with Docker, reached over ssh.
cluster_name: specray

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]
auth:
  ssh_user: YOUR_USER  # of uid 1000, like the image's user, who must read its token
min_workers: 2
max_workers: 2

docker:
  image: specray:0.1.0  # where you pushed the image of cluster/Dockerfile
  container_name: specray
  run_options: [--shm-size=8g, --volume=specray-models:/models]

# Make it with `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands: []  # the image has it all
head_setup_commands: []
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
