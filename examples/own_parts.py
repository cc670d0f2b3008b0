"""A loss, a restart policy and a callback of your own."""

import tempfile

import tgplug


def focal(logits, target):
    """A loss that dwells on the links that the model gets wrong."""
    log_p = logits.log_softmax(dim=1)
    return -(target * (1 - log_p.exp()) ** 2 * log_p).sum() / target.sum()


def small_steps(start, trained):
    """Each update may move the next one's start only a little."""
    return start + (trained - start).clamp(-0.01, 0.01)


class Logger:
    def on_epoch_end(self, report):
        print(f"epoch {report.epoch}: loss {report.loss:.2f}")
        return report.loss < 5  # True stops the fit.

    def on_update_end(self, report):
        print(f"update: {report.events} events, accepted: {report.accepted}")


events = tgplug.datasets.load("collegemsg").events[:2800]
history = events[:2000]
parts = {"loss": focal, "restart": small_steps, "callbacks": [Logger()]}
online = tgplug.OnlineMetaWrapper(tgplug.models.build_model("attentive", history), **parts)
online.fit(history, periods=4, epochs=3)
online.update(events[2000:2400])
with tempfile.TemporaryDirectory() as folder:
    online.save(folder)
    blank = tgplug.models.build_model("attentive", history)
    online = tgplug.OnlineMetaWrapper.load(folder, blank, **parts)  # Code is not stored.
online.update(events[2400:])
