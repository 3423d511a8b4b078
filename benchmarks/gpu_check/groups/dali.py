"""A DALI graph that decodes on the GPU, and whose labels stay on the host."""

from functools import partial

from gpu_check import models
from gpu_check.runs import never_waits, resume_checks
from nvidia.dali import fn, pipeline_def

from restrike.data.dali import DALIPipeline


@pipeline_def
def graph(folder, decoder):
    files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
    images = fn.random_resized_crop(fn.decoders.image(files, device=decoder), size=(32, 32))
    return fn.crop_mirror_normalize(images, mean=[128.0], std=[64.0], mirror=fn.random.coin_flip()), labels


def checks(setting):
    def make(**options):
        bound = partial(graph, models.photos(setting.folder, 31), setting.size("mixed", "cpu"), **options)
        pipeline = DALIPipeline(bound, ["image", "label"], batch_size=4, num_threads=2)
        return models.Classifier(models.ResNet(setting.size(32, 2))), [pipeline], {"limit_val_batches": 0}

    def steps():
        module, (pipeline,), _ = make()
        return never_waits(setting, module, pipeline)

    makers = {"a DALIPipeline": make, "a DALIPipeline with exec_dynamic=False": partial(make, exec_dynamic=False)}
    return {**resume_checks(setting, makers), "steps from a DALIPipeline": steps}
