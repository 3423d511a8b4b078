import torch


class Optimizer:
    """`variable` names the settings that may change after compiling: those given to the constructor."""

    takes_max_grad_norm = True

    def __init__(self, params, **settings):
        self.max_grad_norm = settings.pop("max_grad_norm", None) if self.takes_max_grad_norm else None
        self.variable = set(settings)
        self.device_state = {"ipu_state": None, "ipu_param": None}
        self.torch_class.__init__(self, params, **settings)

    def state_dict(self):
        return {**self.device_state, **torch.optim.Optimizer.state_dict(self)}

    def load_state_dict(self, state):
        torch.optim.Optimizer.load_state_dict(self, state)
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU.")
        self.device_state = {key: state[key] for key in self.device_state}

    def __getstate__(self):
        own = {name: getattr(self, name) for name in ("max_grad_norm", "variable", "device_state")}
        return {**torch.optim.Optimizer.__getstate__(self), **own}


class SGD(Optimizer, torch.optim.SGD):
    torch_class = torch.optim.SGD


class Adam(Optimizer, torch.optim.Adam):
    torch_class = torch.optim.Adam


class AdamW(Optimizer, torch.optim.AdamW):
    torch_class = torch.optim.AdamW


class RMSprop(Optimizer, torch.optim.RMSprop):
    torch_class = torch.optim.RMSprop
    takes_max_grad_norm = False
