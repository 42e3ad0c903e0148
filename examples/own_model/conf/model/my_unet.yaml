_target_: my_unet.UNet
channels: 3
classes: 3
width: 32
heads: 2
