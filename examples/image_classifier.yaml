# Trains the classifier of image_classifier.py on photos/train and photos/val, which hold a folder per class.
# From the root of the clone; stop it at any time, and the same command goes on exactly:
#
#     restrike fit -c examples/image_classifier.yaml --model.num_classes 10 --ckpt_path auto
model:
  class_path: examples.image_classifier.Classifier
  init_args: {num_classes: 10}
data:
  class_path: PipelineDataModule
  init_args:
    train:
      reader: {class_path: restrike.data.readers.file, init_args: {root: photos/train}}
      ops:
        - restrike.data.ops.Decode
        - {class_path: restrike.data.ops.RandomResizedCrop, init_args: {size: 96}}
        - restrike.data.ops.RandomFlip
        - &normalize
          class_path: restrike.data.ops.Normalize
          init_args: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
      batch_size: 32
      shuffle: true
    val:
      reader: {class_path: restrike.data.readers.file, init_args: {root: photos/val}}
      ops:
        - restrike.data.ops.Decode
        - {class_path: restrike.data.ops.Resize, init_args: {size: [96, 96]}}
        - *normalize
      batch_size: 32
trainer:
  max_epochs: 10
  default_root_dir: runs/classifier
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/classifier/checkpoints, save_last: true}
