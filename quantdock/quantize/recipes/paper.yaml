# The OmniQuant paper's method alone: learned clipping and transformation, then plain rounding.
# The paper trains for 20 epochs (40 at 2 bits) on 128 windows of 2048 tokens, on a GPU.
method: omniquant
bits: 4
initialization: paper
epochs: 2
let: true
lwc_lr: 0.01
let_lr: 0.005
augmented_loss: true
error_feedback: false
tuning_epochs: 0
distill: 0
