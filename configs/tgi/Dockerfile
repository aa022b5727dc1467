# TGI with quantdock. From the repository's root:
#   docker build -f configs/tgi/Dockerfile -t tgi-quantdock .
FROM ghcr.io/huggingface/text-generation-inference:3.3.7
COPY . /opt/quantdock
# TGI's compiled kernels need the packages that they were built with, so all of those are held.
# Only safetensors and datasets may move: quantdock needs later ones, and nothing links to them.
# TGI also installs another NCCL than torch asks for, which only an override can keep.
RUN uv pip freeze --exclude-editable | grep -Ev '^(safetensors|datasets)==' > /tmp/held.txt \
 && grep '^nvidia-nccl' /tmp/held.txt > /tmp/nccl.txt \
 && uv pip install --no-cache --constraint /tmp/held.txt --override /tmp/nccl.txt /opt/quantdock
RUN sed -i 's/exec text-generation-launcher/exec quantdock-tgi/' /tgi-entrypoint.sh
