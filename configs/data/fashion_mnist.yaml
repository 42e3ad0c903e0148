# Zalando's Fashion-MNIST from its IDX files, captioned with the names of its classes.
_target_: fa_modules.training.data.fashion_mnist
root: /usr/share/datasets/fashion-mnist # where Debian's dataset-fashion-mnist puts them
image_size: ${oc.select:inherited.image_size,28} # a pretrained model's own, else 28
channels: ${oc.select:inherited.channels,1}
batch_size: 64
