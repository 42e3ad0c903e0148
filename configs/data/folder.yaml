# Your own images, with optional captions in metadata.csv, metadata.jsonl or a .txt beside each image.
_target_: fa_modules.training.data.folder
root: ???
image_size: ${oc.select:inherited.image_size,64} # a pretrained model's own, else 64
channels: ${oc.select:inherited.channels,3}
captions: auto # table, files or none: where to look for them
caption_column: null # needed only if the table leaves it in doubt
encoding: null # of the captions, such as cp1251; null guesses
white_level: null # white in images of more than 8 bits, such as 4095; null is 65535, or 1 for floats
flip: false # mirror half of the examples
batch_size: 16
validation_size: 0
