"""A state component, and modules that need it. Spawned ranks can import them from here."""

from pytorch_lightning.demos.boring_classes import BoringModel

from restrike.state.component import Component
from support.runs import Recorder


class Annealed(Recorder):
    """Its temperature is in no `state_dict`, and its start hook resets it."""

    def on_train_start(self):
        self.temperature = 1.0

    def loss(self, batch, metric):
        self.temperature = 0.9 * getattr(self, "temperature", 1.0)
        return super().loss(batch, metric) * self.temperature


class Temperature(Component):
    incidental = r"\.module"

    def state_dict(self):
        module = self.trainer.lightning_module
        return {"value": module.temperature, "module": id(module)}

    def load_state_dict(self, state):
        self.trainer.lightning_module.temperature = state["value"]

    @classmethod
    def describe(cls, state):
        return {"temperature": state["value"]}


class Spawned(BoringModel):
    temperature = 0.5
