from restrike.plugins.single_device import SingleDevicePlugin


class GPUPlugin(SingleDevicePlugin):
    """One CUDA GPU; an error if there is none. Batches cross from pinned memory, so the host does not wait.

    It has never run on a GPU.
    """
