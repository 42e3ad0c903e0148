# scikit-learn's 1,797 handwritten digits, captioned "zero" to "nine". Needs no download.
_target_: fa_modules.training.data.digits
image_size: ${oc.select:inherited.image_size,8} # a pretrained model's own, else 8
channels: ${oc.select:inherited.channels,1}
