"""The runs that `revisions` compares: every task and main path, through the public interface.

Each case runs in an empty folder, where `in/` holds what `revision_inputs` wrote. The functions
import onert_train only when called, because the runner first chooses which version that is.
"""

import contextlib
import dataclasses
import inspect
import json
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Step = str | Callable[[], None]  # The arguments of `onert-train`, or a function that uses the API.
CHECKPOINTS = "checkpoints"


@dataclasses.dataclass(frozen=True)
class Case:
    """Steps that write files. If `resumes` is set, the first step can resume from CHECKPOINTS."""

    first_step: Step
    later_steps: tuple[Step, ...] = ()
    resumes: bool = False

    def steps(self, with_checkpoints: bool) -> list[Step]:
        first_step = self.first_step
        if with_checkpoints and self.resumes and isinstance(first_step, str):
            first_step += f" --checkpoint-dir {CHECKPOINTS}"
        return [first_step, *self.later_steps]

    def definition(self) -> str:
        """Return a text that changes whenever the steps do, to invalidate cached results."""
        steps = self.steps(with_checkpoints=True)
        return "\n".join(s if isinstance(s, str) else inspect.getsource(s) for s in steps)


def train(model: str, options: str, *later_steps: Step, resumes: bool = True) -> Case:
    """Return a case that trains `in/<model>` to `out.<suffix>`, with a report and a log."""
    outputs = f"-o out{Path(model).suffix} --report report.json --log log.jsonl"
    return Case(f"in/{model} {options} {outputs}", later_steps, resumes)


def commands(first_step: Step, *later_steps: Step) -> Case:
    return Case(first_step, later_steps)


def evaluate(options: str, model: str = "out.tflite") -> str:
    return f"eval {model} {options} --report eval.json --mistakes mistakes.json"


def predict(options: str, *suffixes: str, model: str = "out.tflite") -> list[str]:
    return [f"predict {model} {options} -o predictions.{suffix}" for suffix in suffixes]


def generate(options: str = "", model: str = "out.litertlm", to: str = "answer.txt") -> str:
    return f"generate {model} --prompt 'what colour is the sky ?' --max-tokens 6 {options} > {to}"


def write_json(name: str, value: Any) -> None:
    Path(name).write_text(json.dumps(value, default=lambda array: np.asarray(array).tolist()))


def summarize(evaluation: Any) -> dict[str, Any]:
    """Return the documented fields of an `Evaluation`."""
    fields = ("samples", "loss", "accuracy", "losses", "metrics")
    output_fields = ("name", "loss_name", "loss", "accuracy", "confusion", "class_names")
    outputs = [{key: getattr(out, key) for key in output_fields} for out in evaluation.outputs]
    return {key: getattr(evaluation, key) for key in fields} | {"outputs": outputs}


def fit_custom_loss() -> None:
    from onert_train import Data, Settings, load

    def quartic(outputs: list[np.ndarray], targets: list[np.ndarray]) -> Any:
        error = outputs[0] - targets[0]
        return (error**4).sum(1), [4 * error**3]

    data = Data.open("in/values.npz")
    for name, learning_rate in ("given", 0.01), ("automatic", None):
        model = load("in/linear_output.tflite")
        history = model.fit(data, Settings(loss=quartic, learning_rate=learning_rate, epochs=2))
        model.save(f"{name}.tflite")
        write_json(f"{name}.json", [summarize(history.before), summarize(history.after)])
    model = load("in/two_heads.tflite")
    data = Data("in/x.npy", {"classes": "in/y.npy", "values": "in/sines.npy"})
    model.fit(data, Settings(loss={"values": quartic}, learning_rate=0.01, epochs=2))
    model.save("two_heads.tflite")


def fit_with_observer() -> None:
    """Record the order and values of the callbacks, and the results of the API's methods."""
    from onert_train import Data, Observer, Settings, load

    events: list[object] = []

    class EventRecorder(Observer):
        def on_start(self, info: Any) -> None:
            events.append(["start", info.samples, info.steps_per_epoch, info.trained_parameters])

        def on_step(self, step: int, loss: float) -> None:
            events.append(["step", step, loss])

        def on_epoch(self, epoch: Any) -> None:
            events.append(["epoch", epoch.epoch, epoch.loss, epoch.val_loss, epoch.val_accuracy])

    model = load("in/cnn.tflite")
    data = Data.open("in/photos", input_range="0..1")
    settings = Settings(num_classes="auto", epochs=2, validation_split=0.25)
    history = model.fit(data, settings, EventRecorder())
    model = pickle.loads(pickle.dumps(model))
    model.save("out.tflite")
    predictions = model.predict("in/new_photos")
    answers = [[(a.label, a.score) for a in answers] for answers in predictions.answers]
    evaluations = [history.before, history.after, history.final, model.evaluate("in/photos")]
    write_json("events.json", events)
    write_json("answers.json", [model.labels, list(map(str, predictions.samples)), answers])
    write_json("evaluations.json", list(map(summarize, evaluations)))
    np.savez("weights.npz", *model.weights().values(), names=list(model.weights()))


def fit_from_samples() -> None:
    from onert_train import Data, Settings, load

    samples = list(zip(np.load("in/x.npy"), np.load("in/y.npy"), strict=True))
    model = load("in/mlp.tflite")
    model.fit(Data.from_samples(samples), Settings(epochs=2))
    model.replace_head(3)
    model.fit(Data.from_samples(samples), Settings(epochs=1, learning_rate=0.01))
    model.save("out.tflite")


def run_steppers() -> None:
    from onert_train import Settings, load

    images = np.load("in/images.npz")
    runs = {
        "float": ("cnn", Settings(optimizer="sgd")),
        "int8": ("cnn_int8", Settings()),
        "lora": ("cnn", Settings(lora_rank=2)),
        "teacher": ("cnn", Settings(teacher="in/trained_cnn.tflite")),
    }
    for name, (model_name, settings) in runs.items():
        model = load(f"in/{model_name}.tflite")
        stepper = model.stepper(settings)
        losses = [stepper.step(images["x"][i::4], images["y"][i::4]) for i in range(4)]
        stepper.set_weights({key: 0.9 * value for key, value in stepper.weights().items()})
        model.save(f"{name}.tflite")
        write_json(f"{name}.json", losses)
    model = load("in/llama4.litertlm")
    stepper = model.stepper(Settings(learning_rate=0.01))
    write_json("language.json", [stepper.step(["a b", "c d"], ["e", "f a"]) for _ in range(3)])
    model.save("language.litertlm")


def interrupt_and_resume(last_checkpoint: int, model_name: str, data: str, **options: Any) -> None:
    """Stop a run partway, unless CHECKPOINTS is there already, and finish it from a copy."""
    from onert_train import Observer, Settings, load

    class Interrupter(Observer):
        def should_stop(self) -> bool:
            return Path(CHECKPOINTS, f"checkpoint-{last_checkpoint:06}.otc").exists()

    if not Path(CHECKPOINTS).exists():
        settings = Settings(checkpoint_dir=CHECKPOINTS, checkpoint_every=1e-9, **options)
        with contextlib.suppress(KeyboardInterrupt):
            load(model_name).fit(data, settings, Interrupter())
    shutil.copytree(CHECKPOINTS, "copy")
    model = load(model_name)
    model.fit(data, Settings(checkpoint_dir="copy", **options))
    model.save("out.tflite")


def interrupt_head_stage() -> None:
    options = {"num_classes": 3, "head_first": 4, "epochs": 2, "batch_size": 8}
    interrupt_and_resume(2, "in/trained_cnn.tflite", "in/images.npz", **options)


def interrupt_quantized_epoch() -> None:
    options = {"epochs": 3, "batch_size": 4, "keep_best": True, "validation_split": 0.25}
    interrupt_and_resume(14, "in/cnn_int8.tflite", "in/images.npz", **options)


AUTO = "--epochs 2 --batch-size 8"  # Without a learning rate, the run chooses its recipe.
FIXED = f"{AUTO} --learning-rate 0.01"
NEW_HEAD = "--num-classes auto"
VALIDATE = "--validation-split 0.25"
BLOBS = "--data in/blobs.npz"
IMAGES = "--data in/images.npz"
PHOTOS = "--data in/photos"
REVIEWS = "--data in/text/reviews.csv --tokenizer in/text/tokenizer.json"
ANOMALIES = "--task reconstruct --input in/x.npy"
TWO_TARGETS = "--input in/x.npy --target classes=in/y.npy --target values=in/sines.npy"
CHATS = "--data in/chats.jsonl --epochs 2 --batch-size 2"
RESNET = "--data in/pretrainedResnet.npz --epochs 2 --batch-size 8"

CASES = {
    "classify-arrays": train(
        "mlp.tflite",
        f"{BLOBS} {FIXED}",
        evaluate(f"{BLOBS} --top-k 2"),
        *predict("in/x.npy", "npy", "csv", "json"),
    ),
    "classify-defaults": train("mlp.circle", BLOBS),
    "classify-numpy-backend": train("cnn.tflite", f"{IMAGES} {FIXED} {VALIDATE} --backend numpy"),
    "classify-sgd": train(
        "mlp.tflite",
        f"{BLOBS} {FIXED} --optimizer sgd --momentum 0.9 --reduction sum --no-shuffle --threads 1",
    ),
    "classify-sgd-auto": train("mlp.tflite", f"{BLOBS} {AUTO} --optimizer sgd --seed 3"),
    "classify-schedule": train(
        "mlp.tflite",
        f"{BLOBS} {FIXED} --optimizer adamw --schedule linear --warmup 3 --clip-norm 0.1",
    ),
    "classify-weighted": train(
        "mlp.tflite",
        f"{BLOBS} {FIXED} {VALIDATE} --class-weights balanced --label-smoothing 0.1"
        " --sample-weights in/sample_weights.npy",
    ),
    "classify-focal": train("mlp.tflite", f"{BLOBS} {FIXED} --loss focal --ignore-label 2"),
    "classify-one-hot": train("linear_output.tflite", f"--data in/one_hot.npz {FIXED}"),
    "classify-mse": train("mlp.tflite", f"{BLOBS} {FIXED} --loss mse"),
    "classify-multi-label": train(
        "sigmoid.tflite", f"--data in/multi_label.npz {AUTO}", evaluate("--data in/multi_label.npz")
    ),
    "classify-early-stop": train(
        "mlp.tflite",
        f"--data in/noisy.npz --epochs 30 --lr 0.05 {VALIDATE} --early-stop 2 --keep-best",
    ),
    "classify-few-samples": train(
        "trained.tflite", "--data in/few.npz --validation-data in/blobs.npz"
    ),
    "classify-rollback": train(
        "trained.tflite", f"{BLOBS} --epochs 3 --batch-size 4 --weight-decay 40"
    ),
    "classify-csv": train(
        "mlp.circle",
        f"--data in/table.csv {AUTO} --input-mean 1 --input-std 2",
        "eval out.circle --data in/table.csv --report eval.json --mistakes mistakes.csv",
        *predict("in/table.csv", "csv", "json", model="out.circle"),
    ),
    "classify-images": train(
        "cnn.tflite",
        f"{PHOTOS} {FIXED} {VALIDATE} --input-range imagenet --flip --crop",
        evaluate(PHOTOS),
        *predict("in/photos", "csv", "json", "npz"),
    ),
    "classify-images-augment": train(
        "photo_cnn.tflite", f"{PHOTOS} {AUTO} {NEW_HEAD} {VALIDATE} --augment"
    ),
    "classify-text": train(
        "text.tflite",
        f"{REVIEWS} {NEW_HEAD} {VALIDATE}",
        evaluate(REVIEWS),
        *predict("'A very good film' --tokenizer in/text/vocab.txt", "csv", "json"),
    ),
    "classify-audio": train(
        "audio.tflite",
        f"--data in/audio {AUTO} {NEW_HEAD} {VALIDATE}",
        evaluate("--data in/audio"),
        *predict("in/audio", "csv", "json"),
    ),
    "classify-audio-no-augment": train(
        "audio.tflite", f"--data in/audio {FIXED} {NEW_HEAD} --no-augment"
    ),
    "head-new": train("trained.tflite", f"--data in/four_classes.csv {AUTO} {NEW_HEAD}"),
    "head-first": train(
        "trained_cnn.tflite", f"{IMAGES} {FIXED} --head-first 2 --step-scale rms --schedule cosine"
    ),
    "head-add-class": train("trained.tflite", f"--data in/four_classes.csv {AUTO} --add-classes"),
    "head-imprint-table": train(
        "trained.tflite", "--data in/fourth_class.csv --add-classes", resumes=False
    ),
    "head-imprint-images": train(
        "photo_cnn.tflite", "--data in/new_photos --add-classes", resumes=False
    ),
    "freeze-backbone": train("trained_cnn.tflite", f"{IMAGES} {FIXED} {VALIDATE} --train-last 1"),
    "freeze-operators": train("cnn.tflite", f"{IMAGES} {FIXED} --train 2- --freeze 3"),
    "freeze-all-but-biases": train("cnn.tflite", f"{IMAGES} {FIXED} --train-bias-only"),
    "lora": train("trained_cnn.tflite", f"{IMAGES} {FIXED} --lora-rank 2"),
    "lora-auto": train("trained_cnn.tflite", f"{IMAGES} {AUTO} --lora-rank 2 --num-classes 3"),
    "lora-int8": train("cnn_int8.tflite", f"{IMAGES} {FIXED} --lora-rank 2"),
    "memory-budget": train(
        "large_cnn.tflite", "--data in/large_images.npz --epochs 2 --memory-budget 80MB"
    ),
    "memory-budget-language": train("llama8.litertlm", f"{CHATS} --memory-budget 200MB"),
    "regress": train(
        "linear_output.tflite",
        f"--data in/values.npz {AUTO} {VALIDATE}",
        evaluate("--data in/values.npz"),
        *predict("in/x.npy", "csv", "json"),
    ),
    "regress-csv-huber": train("one_output.tflite", f"--data in/values.csv {FIXED} --loss huber"),
    "regress-cosine": train("linear_output.tflite", f"--data in/values.npz {FIXED} --loss cosine"),
    "two-outputs": train(
        "two_heads.tflite",
        f"{TWO_TARGETS} {AUTO} {VALIDATE} --loss values=mae --loss-weight values=2",
        evaluate(TWO_TARGETS),
        *predict("in/x.npy", "npz", "json"),
    ),
    "anomaly": train(
        "autoencoder.tflite",
        f"{ANOMALIES} {AUTO}",
        *predict("in/x.npy --task reconstruct", "csv", "json"),
    ),
    "anomaly-labels": train(
        "autoencoder.tflite",
        f"{ANOMALIES} --target in/is_anomaly.npy {FIXED} {VALIDATE}",
        evaluate(f"{ANOMALIES} --target in/is_anomaly.npy"),
    ),
    "segment": train(
        "segmenter.tflite",
        f"--data in/masks --epochs 2 {NEW_HEAD} {VALIDATE}",
        evaluate("--data in/masks"),
        *predict("in/masks/images", "csv", "json", "npy"),
    ),
    "segment-colours-dice": train(
        "segmenter.tflite", f"--data in/colour_masks {FIXED} {NEW_HEAD} --loss dice --no-augment"
    ),
    "segment-argmax": train("argmax_segmenter.tflite", f"--data in/masks {FIXED} {NEW_HEAD}"),
    "detect-ssd-voc": train(
        "ssd.tflite",
        f"--data in/voc --epochs 2 {NEW_HEAD}",
        evaluate("--data in/voc"),
        *predict("in/voc/JPEGImages --min-score 0.01", "csv", "json"),
    ),
    "detect-mediapipe-coco": train(
        "mediapipe.tflite",
        f"--data in/coco {FIXED} {NEW_HEAD} --train-last 1 --no-augment",
        *predict("in/coco/val2017 --min-score 0.01", "json"),
    ),
    "detect-yolo": train(
        "yolo.tflite",
        f"--data in/yolo {FIXED} {NEW_HEAD}",
        evaluate("--data in/yolo"),
        *predict("in/yolo/images/val --min-score 0.01", "csv"),
    ),
    "detect-same-classes": train(
        "trained_ssd.tflite", f"--data in/coco {AUTO}", evaluate("--data in/yolo")
    ),
    "sequence-streaming": train(
        "streaming.tflite",
        f"--data in/sequences.npz {AUTO}",
        *predict("in/sequences.npz", "npy"),
    ),
    "sequence-loop": train("loop.tflite", f"--data in/sequences.npz {FIXED}"),
    "sequence-branch": train("branch.tflite", f"--data in/frames.npz {FIXED}"),
    "sequence-signatures": train("signatures.tflite", f"{AUTO} --signature one"),
    "language-chat-int8": train(
        "llama8.litertlm",
        f"{CHATS} --save-adapter adapter.safetensors",
        "merge in/llama8.litertlm adapter.safetensors -o merged.litertlm",
        "eval out.litertlm --data in/prompts.jsonl --report eval.json",
        generate(),
        generate("--temperature 1 --top-k 9 --top-p 0.9 --seed 1", to="sampled.txt"),
    ),
    "language-prompts-int4": train(
        "llama4.litertlm",
        f"--data in/prompts.jsonl {FIXED} {VALIDATE} --save-adapter adapter.safetensors",
        generate("--adapter adapter.safetensors", model="in/llama4.litertlm"),
    ),
    "language-defaults": train("llama32.litertlm", "--data in/prompts.jsonl"),
    "language-plain-text": train(
        "llama32.litertlm", f"--data in/corpus.txt {FIXED} --sequence-length 12 --lora-rank 0"
    ),
    "language-whole-sequence": train(
        "gemma_sequence.tflite",
        f"--data in/prompts.jsonl --tokenizer in/llama8.litertlm {FIXED}",
        generate("--tokenizer in/llama8.litertlm", model="out.tflite"),
    ),
    "language-teacher": train("llama8.litertlm", f"{CHATS} --teacher in/qwen.tflite"),
    "language-teacher-tokens": train(
        "gemma_sequence.tflite",
        f"--task language --data in/tokens.npy {FIXED} --teacher in/qwen.tflite",
    ),
    "language-quantize": train(
        "llama32.litertlm", f"{CHATS} --quantize int8-weights", resumes=False
    ),
    "distill-no-labels": train(
        "mlp.tflite",
        f"--data in/x.npy --teacher in/trained.tflite {AUTO} {NEW_HEAD}"
        " --validation-data in/blobs.npz",
        "eval out.tflite --data in/x.npy --teacher in/trained.tflite --report eval.json",
    ),
    "distill-labels": train(
        "mlp.tflite",
        f"{BLOBS} --teacher in/trained.tflite {FIXED} {VALIDATE} --loss-weight teacher=0.5",
    ),
    "distill-augmented": train(
        "cnn.tflite", f"{PHOTOS} --teacher in/photo_cnn.tflite {AUTO} --flip --input-range -1..1"
    ),
    "distill-self": train(
        "trained.tflite", f"--data in/four_classes.csv --teacher self --add-classes {FIXED}"
    ),
    "distill-self-new-head": train(
        "trained.tflite", f"--data in/four_classes.csv --teacher self {NEW_HEAD} {AUTO}"
    ),
    "distill-regress": train(
        "linear_output.tflite", f"--data in/x.npy --teacher in/linear_output_2.tflite {FIXED}"
    ),
    "distill-detect": train(
        "ssd_two_classes.tflite",
        f"--data in/voc --teacher in/trained_ssd.tflite {FIXED} {NEW_HEAD}",
    ),
    "distill-segment": train(
        "segmenter_three_classes.tflite",
        f"--data in/masks/images --task segment --teacher in/trained_segmenter.tflite {FIXED}",
    ),
    "distill-float-source": train(
        "cnn_int8.tflite", f"--data in/images.npy --teacher in/trained_cnn.tflite {AUTO}"
    ),
    "quantize-int8": train("trained_cnn.tflite", "--data in/images.npy --quantize int8"),
    "quantize-int8-new-head": train(
        "photo_cnn.tflite", f"{PHOTOS} {AUTO} {NEW_HEAD} {VALIDATE} --quantize int8"
    ),
    "quantize-weights": train("trained.tflite", f"{BLOBS} {FIXED} --quantize int8-weights"),
    "quantize-float16": commands("in/trained_cnn.tflite --quantize float16 -o out.tflite"),
    "int8-file": train(
        "cnn_int8.tflite",
        f"{IMAGES} --epochs 3 --batch-size 4 --lr 0.02 {VALIDATE} --keep-best",
        evaluate(IMAGES),
        *predict("in/images.npy", "npy"),
    ),
    "int8-file-new-head": train("cnn_int8.tflite", f"{IMAGES} {AUTO} --num-classes 4"),
    "int8-file-dequantize": train("cnn_int8.tflite", f"{IMAGES} {FIXED} --dequantize --add-bias"),
    "uint8-file": train("cnn_uint8.tflite", f"{IMAGES} {FIXED}"),
    "int16-file": train("cnn_int16.tflite", f"{IMAGES} {FIXED}"),
    "float16-file": train("cnn_float16.tflite", f"{IMAGES} {FIXED}"),
    "real-keras": train("keras_cnn_flatten.tflite", f"--data in/keras_cnn_flatten.npz {AUTO}"),
    "real-keyword-int8": train("kws_ref_model.tflite", f"--data in/kws_ref_model.npz {FIXED}"),
    "real-resnet-lora": train("pretrainedResnet.tflite", f"{RESNET} --lr 0.003 --lora-rank 4"),
    "real-resnet-int8": train("pretrainedResnet_quant.tflite", f"{RESNET} --num-classes 4"),
    "smoke-float16": train("face_detection_short_range.tflite", "--epochs 2 --batch-size 2"),
    "smoke-two-heads": train("keras_siamese_two_heads.tflite", AUTO),
    "smoke-unet": train("keras_unet.tflite", AUTO),
    "smoke-tokens": train("tico_decoder.circle", AUTO),
    "smoke-fixed-batch": train("knift_float.tflite", "--epochs 2 --batch-size 2"),
    "smoke-detector": train("ssd.tflite", AUTO),
    "smoke-language": train("llama8.litertlm", "--epochs 2"),
    "inspect": commands(
        "dump in/cnn.tflite --format json --backward > cnn.json",
        "dump in/cnn_int8.tflite --format json --train-last 1 --num-classes 4 > int8.json",
        "dump in/ssd.tflite --format json --backward > ssd.json",
        "dump in/llama4.litertlm --format json > language.json",
        "dump in/cnn.tflite > cnn.txt",
        "check in/mlp.tflite",
        "check in/cnn_int8.tflite --teacher in/trained_cnn.tflite --data in/images.npy",
    ),
    "upstream-raw": commands(
        "in/mlp.circle --load_input:raw in/x.bin --load_expected:raw in/y.bin --epoch 2"
        " --batch_size 8 --learning_rate 0.01 --optimizer 2 --loss 2 --loss_reduction_type 1"
        " --num_of_trainable_ops -1 --export_circle out.circle --export_circleplus plus.circle"
        " --export_checkpoint out.ckpt"
    ),
    "api-custom-loss": commands(fit_custom_loss),
    "api-observer": commands(fit_with_observer),
    "api-from-samples": commands(fit_from_samples),
    "api-steppers": commands(run_steppers),
    "interrupt-head-stage": Case(interrupt_head_stage, resumes=True),
    "interrupt-mid-epoch": Case(interrupt_quantized_epoch, resumes=True),
}
