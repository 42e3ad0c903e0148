_target_: my_shapes.Shapes
count: 3000
size: 16
