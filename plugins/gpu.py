from restrike.plugins.single_device import SingleDevicePlugin


class GPUPlugin(SingleDevicePlugin):
    """One CUDA GPU; an error if there is none. Batches cross from pinned memory, so the host does not wait.

    It has never run on a GPU.

    For the first GPU:

        Trainer(plugins=[GPUPlugin(0)], deterministic=True)  # the same as gpus=[0]

    Args:
        device: The device, or the index of a GPU. By default, the one that the Trainer's flags choose.
        *args: As for Lightning's `SingleDeviceStrategy`.
        **kwargs: As for Lightning's `SingleDeviceStrategy`.
    """
