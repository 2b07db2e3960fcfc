"""The litert-tunner baseline of `benchmarks.quantizing`: distillation as its README recommends."""

import sys

import keras
import litert_tunner
import numpy as np
from litert_tunner.distillation import Trainer, kl_loss, prepare_for_finetuning

if __name__ == "__main__":
    student, teacher, samples, epochs, learning_rate, output = sys.argv[1:]
    model = litert_tunner.load_model(student)
    prepare_for_finetuning(model)
    trainer = Trainer(model, litert_tunner.load_model(teacher), kl_loss)
    trainer.compile(optimizer=keras.optimizers.Adam(float(learning_rate)))
    trainer.fit(np.load(samples), batch_size=32, epochs=int(epochs), verbose=2)
    litert_tunner.save_model(model, output)
