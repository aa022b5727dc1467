"""What quantdock adds to TGI, as its messages name it. A failed probe turns off some of these."""

from quantdock.hosting.patching import Features

FEATURES = Features("TGI", "3.3.1 to 3.3.7")

LOADING = "loading packed models"
COMMAND_LINE = "extending the shard's --quantize and --dtype"
ATTENTION_CHOICE = "choosing the attention"
PLAN = "choosing the dtype and guarding float16"
ACCOUNTING = "checking that TGI uses every tensor"
LENIENT_CONFIG = "reading a config.json that Transformers cannot"
PACKED_HEADS = "serving a packed head"
PACKED_EMBEDDINGS = "keeping an embedding packed"
PACKED_ROUTERS = "serving a packed router or projection"
PACKED_EXPERTS = "serving packed experts"
MIXED_LAYERS = "fusing packed layers with dense ones"
TRANSFORMERS_MODELS = "serving packed models on Transformers"
TRANSFORMERS_ATTENTION = "serving packed Transformers models with TGI's attention"
EARLY_REFUSAL = "refusing encoder-decoder and vision models before they load"
