"""The command-line options, their `--help` texts, and which subcommand takes which.

An option whose name is a field of `Settings` sets that field. The constants that end in
`_PARAMETERS` are the subcommands' complete lists.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

from typing import get_args

import click

from .. import settings
from ..tasks.registry import list_task_names
from ..upstream import losses
from .parsing import (
    NumberedChoice,
    PerOutputChoice,
    group,
    option,
    parse_byte_size,
    parse_class_count,
    parse_class_weights,
    parse_duration,
    parse_input_size,
    parse_numbers,
    validate_output_sizes,
)

_PATH = click.Path(readable=False)
_POSITIVE_INT = click.IntRange(min=1)
_LOSS_NAMES = get_args(settings.LossName)
_LOSS_CHOICE = PerOutputChoice(_LOSS_NAMES, losses.LOSS_CODES)
_OPTIMIZER_CHOICE = NumberedChoice(get_args(settings.OptimizerName), {"1": "sgd", "2": "adam"})
_REDUCTION_CHOICE = NumberedChoice(get_args(settings.Reduction), {"1": "mean", "2": "sum"})

_MODEL = click.Argument(["model"], type=_PATH)
# Training may name the model with upstream's `--modelfile` instead.
_OPTIONAL_MODEL = click.Argument(["model"], type=_PATH, required=False, metavar="MODEL")
_SAMPLES = click.Argument(["samples"], nargs=-1, metavar="[FILE_FOLDER_OR_TEXT]...")
_ADAPTER_FILE = click.Argument(["adapter"], type=_PATH)

_DATA = group(
    "Data",
    option(
        "--data",
        _PATH,
        "The data set: an .npz, CSV or JSONL file, or a folder of images, audio, sensor recordings "
        "or texts, with their classes or annotations.",
        "PATH",
    ),
    option(
        "--input inputs",
        _PATH,
        "An .npy file for one model input. Repeatable.",
        "[NAME=]FILE",
        multiple=True,
    ),
    option(
        "--target targets",
        _PATH,
        "An .npy file with the targets for one output. Repeatable.",
        "[NAME=]FILE",
        multiple=True,
    ),
    option(
        "--label-column",
        str,
        "The table column with the labels, by name or by number from 0.",
        "COLUMN",
    ),
    option(
        "--ignore-column",
        str,
        "Leave this column of a table out, by name or by number from 0. Repeatable.",
        "COLUMN",
        multiple=True,
    ),
    option(
        "--exclude",
        str,
        "Leave out the data's files and folders with this name or path, such as 'old/*'. "
        "Repeatable.",
        "PATTERN",
        multiple=True,
    ),
    option(
        "--input-mean",
        parse_numbers,
        "Scale inputs to (x - M) / S. Give one mean, or one per channel.",
        "M[,M..]",
    ),
    option("--input-std", parse_numbers, "The standard deviation S in that formula.", "S[,S..]"),
    option(
        "--input-range",
        get_args(settings.InputRange),
        "The model's pixel range: 0..1, -1..1, 0..255 or imagenet.",
        "RANGE",
    ),
    option(
        "--resize",
        get_args(settings.ResizeMode),
        "How your app fits an image to the model: stretch, letterbox, or crop the centre (default: "
        "letterbox for a YOLO, otherwise stretch).",
        "MODE",
    ),
    option(
        "--interpolation",
        get_args(settings.Interpolation),
        "How your app shrinks an image: bilinear, as MediaPipe, OpenCV and Android do (the "
        "default), or antialias, as Pillow and torchvision do.",
        "METHOD",
    ),
    option("--labels", _PATH, "Class names in output order, one per line.", "FILE"),
    option(
        "--task",
        tuple(list_task_names()),
        f"One of {', '.join(list_task_names())} (default: inferred from the model and the data).",
        "TASK",
    ),
    option(
        "--sample-rate",
        _POSITIVE_INT,
        "The model's audio sample rate, if its metadata has none.",
        "HZ",
    ),
    option(
        "--frontend",
        get_args(settings.FrontendName),
        "The features that the model takes in place of a waveform: mfcc as in MLPerf Tiny, or "
        "micro as in tflite-micro.",
        "NAME",
    ),
    option(
        "--tokenizer",
        _PATH,
        "A tokenizer.json, SentencePiece model, vocab.txt or .litertlm bundle, if the model "
        "includes no tokenizer.",
        "FILE",
    ),
    option(
        "--text-column",
        str,
        "The table column with the texts, by name or by number from 0.",
        "COLUMN",
    ),
    option(
        "--sequence-length",
        _POSITIVE_INT,
        "Truncate texts to N tokens, or pack plain text into samples of N tokens.",
        "N",
    ),
)
_ENTRY_POINT = group(
    "Data",
    option("--signature", str, "The entry point to use, if the model has several.", "NAME"),
    option(
        "--state",
        str,
        "Feed this output back to this input at the next time step. Repeatable.",
        "INPUT=OUTPUT",
        multiple=True,
    ),
)
_SAMPLE_WEIGHTS = group(
    "Data",
    option(
        "--sample-weights", _PATH, "One loss weight per sample, as .npy or one per line.", "FILE"
    ),
)
_SHAPE_INPUTS = group(
    "Data",
    option(
        "--input inputs",
        _PATH,
        "An .npy file for an input that determines tensor shapes.",
        "NAME=FILE",
        multiple=True,
    ),
)
_VALIDATION = group(
    "Data",
    option(
        "--validation-data", _PATH, "Validation data, in any format that --data accepts.", "PATH"
    ),
    option("--validation-split", float, "Hold out this fraction for validation (default: 0)."),
)
_AUGMENTATION = group(
    "Data",
    option("--flip", bool, "Flip images horizontally at random."),
    option("--crop", bool, "Crop images at random."),
    option(
        "--augment",
        bool,
        "Flip, crop, scale and recolour images, or shift recordings and add noise to audio "
        "(default: on, except for images with classes).",
    ),
    option(
        "--no-augment",
        bool,
        "Turn augmentation off. For audio, use each clip's loudest window as it is.",
    ),
    option("--noise", _PATH, "Mix this audio into the clips (default: synthetic noise).", "FOLDER"),
    option(
        "--views",
        int,
        "Repeat the augmentation every N epochs, so that frozen layers can be cached (default: "
        "automatic, or 0 with --lr, which never repeats it).",
    ),
    option(
        "--low-res-epochs",
        int,
        "Train the first N epochs on smaller images (default: automatic, or 0 with --lr).",
    ),
)
_TRAINING_LOOP = group(
    "Training loop",
    option(
        "--epochs", int, f"Passes over the data (default: {settings.DEFAULT_EPOCHS}, or by task)."
    ),
    option(
        "--time-budget",
        parse_duration,
        "Choose the epochs so that the run ends within this time, such as 90s or 10m.",
        "DURATION",
    ),
    option(
        "--batch-size",
        int,
        f"Samples per update (default: {settings.DEFAULT_BATCH_SIZE}, or by task).",
    ),
    option(
        "--seed", int, "The seed for shuffling and everything else that is random (default: 0)."
    ),
    option("--no-shuffle", bool, "Keep the samples in order."),
    option(
        "--early-stop",
        int,
        "Stop after N epochs without a lower loss (the validation loss, if there is one).",
    ),
    option(
        "--keep-best",
        bool,
        "Write the weights with the lowest loss, even if they are the starting weights.",
    ),
)
_OPTIMIZER = group(
    "Optimizer",
    option("--optimizer", _OPTIMIZER_CHOICE, "The optimizer (default: adam).", "sgd|adam|adamw"),
    option(
        "--learning-rate --lr learning_rate",
        float,
        "The learning rate, or its peak with a schedule. By default it is found automatically, and "
        "the options marked 'automatic' below are chosen with it.",
    ),
    option("--momentum", float, "Momentum, for sgd only (default: 0)."),
    option("--weight-decay", float, "Decoupled weight decay (default: 0, or 0.004 for adamw)."),
    option("--clip-norm", float, "Clip the global gradient norm to this value."),
    option(
        "--schedule",
        get_args(settings.ScheduleName),
        "The learning rate schedule: constant, or a cosine or linear decay to 0 (default: "
        "automatic, or constant with --lr).",
        "NAME",
    ),
    option(
        "--warmup",
        int,
        "Raise the learning rate linearly over N steps (default: automatic, or 0 with --lr).",
    ),
    option(
        "--step-scale",
        get_args(settings.StepScale),
        "rms scales each filter's update by the root mean square of its weights, and centered "
        "also subtracts the mean of its inputs (default: automatic, or none with --lr).",
        "NAME",
    ),
    option(
        "--layer-decay",
        float,
        "Give each layer F times the learning rate of the next (default: automatic, or 1 with "
        "--lr).",
    ),
    option(
        "--l2-sp",
        float,
        "The weight of a penalty on the distance from the starting weights, against forgetting "
        "(default: automatic, or 0 with --lr).",
    ),
    option(
        "--head-first",
        int,
        "First train only the head, for N epochs (default: automatic, or 0 with --lr).",
    ),
    option(
        "--head-learning-rate",
        float,
        "Adam's learning rate for those epochs (default: automatic, or 0.001 with --lr).",
    ),
)
_LOSS = group(
    "Loss",
    option(
        "--loss",
        _LOSS_CHOICE,
        f"One of {', '.join(_LOSS_NAMES)}, for all outputs or for one (default: inferred from the "
        "model and the targets). Repeatable.",
        "[OUTPUT=]NAME",
        callback=_LOSS_CHOICE.resolve_numbers,
        multiple=True,
    ),
    option(
        "--loss-weight",
        str,
        "The weight of one output's loss, or of 'teacher' or 'labels' in distillation (default: "
        "1). Repeatable.",
        "OUTPUT=F",
        multiple=True,
    ),
    option("--ignore-label", int, "Exclude this label from losses and metrics."),
    option(
        "--loss-at",
        str,
        "Attach the loss to this tensor, by name or index, instead of the output. Repeatable.",
        "TENSOR",
        multiple=True,
    ),
)
_TRAINING_LOSS = group(
    "Loss",
    option(
        "--reduction",
        _REDUCTION_CHOICE,
        "Average or sum the gradient over a batch (default: mean).",
        "mean|sum",
    ),
    option(
        "--label-smoothing",
        float,
        "Mix this fraction of the uniform distribution into the labels (default: automatic, or 0 "
        "with --lr).",
    ),
    option(
        "--class-weights",
        parse_class_weights,
        "One loss weight per class, 'balanced' or 'none' (default: automatic, or none with --lr).",
        "W,W..",
    ),
)
_TRAINABLE_LAYERS = group(
    "What to train",
    option(
        "--num-classes",
        parse_class_count,
        "Replace the head with one for N classes; auto counts them in the data.",
        "N|auto",
    ),
    option(
        "--num-keypoints",
        parse_class_count,
        "Give a keypoint model heads for N keypoints; auto counts them in the data.",
        "N|auto",
    ),
    option("--train-last", int, "Train only the last N layers that have weights."),
    option(
        "--train",
        str,
        "Train only these operators: 7, 3-12, or a name such as 'block_1*'. Repeatable.",
        "OPS",
        multiple=True,
    ),
    option(
        "--freeze",
        str,
        "Freeze these operators, written as for --train. Repeatable.",
        "OPS",
        multiple=True,
    ),
    option("--train-bias-only", bool, "Train only biases and offsets."),
    option("--add-bias", bool, "Add a bias to layers that have none."),
    option(
        "--lora-rank",
        int,
        "Train LoRA adapters of rank R, which are merged into the written model (default: 8 for "
        "language models, otherwise 0, which means no LoRA).",
        "R",
    ),
)
_ADD_CLASSES = group(
    "What to train", option("--add-classes", bool, "Append the data's new classes to the model's.")
)
_TEACHER = group(
    "Distillation and quantization",
    option(
        "--teacher",
        _PATH,
        "Use this model's outputs as targets (distillation), with or without labels. 'self' means "
        "the model's starting weights.",
        "FILE",
    ),
)
_FLOAT_MODEL = group(
    "Quantization error",
    option(
        "--teacher",
        _PATH,
        "The float model to compare a quantized MODEL with, layer by layer.",
        "FILE",
    ),
)
_QUANTIZATION = group(
    "Distillation and quantization",
    option(
        "--quantize",
        get_args(settings.QuantizeMode),
        "Quantize a float TFLite model to int8, int8-weights or float16, and train the result.",
        "KIND",
    ),
    option(
        "--io-type",
        get_args(settings.IOType),
        "The type of a quantized model's inputs and outputs: float32, int8 or uint8.",
        "TYPE",
    ),
    option("--per-tensor", bool, "Give each layer's weights one scale, for older runtimes."),
    option("--dequantize", bool, "Convert the model to float32 before training."),
)
_BUDGETS = group(
    "Fitting a device",
    option("--max-size", parse_byte_size, "The budget for the model file, such as 300KB.", "SIZE"),
    option("--max-arena", parse_byte_size, "The budget for its arena in tflite-micro.", "SIZE"),
)
_STRUCTURE = group(
    "Fitting a device",
    option("--input-size", parse_input_size, "Rebuild the model for this image size.", "N|HxW"),
    option("--prune", float, "Remove channels with this share of the multiply-accumulates.", "F"),
)
_TARGET = group(
    "Fitting a device",
    option(
        "--target runtime",
        get_args(settings.TargetName),
        "Measure the model in this runtime: litert, onert, tflite-micro or ethos-u.",
        "RUNTIME",
    ),
)
_REPORTS = group(
    "Output",
    option("--report", _PATH, "Write the settings and metrics as JSON.", "FILE"),
    option(
        "--plot",
        _PATH,
        "Plot curves, the confusion matrix, boxes or masks as .png or .svg.",
        "FILE",
    ),
)
_TRAINING_OUTPUTS = group(
    "Output",
    option(
        "-o --output",
        _PATH,
        "Write the trained model. A .zip or a folder/ is an nnpackage.",
        "FILE",
    ),
    option("--allow-worse", bool, "Write the model even if it is worse than it was at the start."),
    option(
        "--save-adapter", _PATH, "Write a language model's LoRA adapter as .safetensors.", "FILE"
    ),
    option(
        "--log", _PATH, "Write a line of JSON for each step and epoch, during training.", "FILE"
    ),
    option(
        "--checkpoint-dir",
        _PATH,
        "Save checkpoints here. Running the same command again resumes from them.",
        "DIR",
    ),
    option(
        "--checkpoint-every",
        float,
        "The interval between checkpoints within an epoch (default: 300).",
        "SECONDS",
    ),
)
_RESOURCES = group(
    "Speed and memory",
    option("--threads", int, "The number of threads (default: all available cores)."),
    option(
        "--backend",
        get_args(settings.BackendName),
        "Compute with NumPy or the native C kernels (default: auto, native if installed).",
    ),
    option(
        "--memory-budget",
        parse_byte_size,
        "Keep the peak memory under this size, such as 128MB.",
        "SIZE",
    ),
)
_TRAINING_SPEED = group(
    "Speed and memory",
    option(
        "--precision",
        get_args(settings.Precision),
        "mixed rounds the operands of large matrix products to 16 bits in training steps "
        "(default: automatic, or float32 with --lr).",
    ),
    option("--profile", bool, "Show the time of each operator."),
    option("--distributed", bool, "Split each batch among the MPI ranks that mpiexec starts."),
)
_UPSTREAM = group(
    "Upstream's onert_train",
    option(
        "--load_input:raw raw_inputs",
        _PATH,
        "Inputs as raw bytes. The run then trains and prints as upstream (onert_train in Samsung's "
        "ONE project) does.",
        "FILE",
    ),
    option("--load_expected:raw raw_targets", _PATH, "Targets as raw bytes.", "FILE"),
    option("--modelfile", _PATH, "The same as MODEL.", "FILE"),
    option("--epoch upstream_epochs", int, "The same as --epochs."),
    option("--batch_size upstream_batch_size", int, "The same as --batch-size."),
    option("--learning_rate upstream_learning_rate", float, "The same as --learning-rate."),
    option(
        "--loss_reduction_type upstream_reduction",
        _REDUCTION_CHOICE,
        "1 is mean and 2 is sum. --loss and --optimizer accept upstream's numbers too.",
        "1|2",
    ),
    option(
        "--validation_split upstream_validation_split", float, "The same as --validation-split."
    ),
    option(
        "--num_of_trainable_ops",
        int,
        "Train only the last N operators of any kind, or all with -1.",
    ),
    option("--metric", click.IntRange(max=0), "0 also prints the categorical accuracy.", "N"),
    option("--checkpoint", _PATH, "Start from a checkpoint in upstream's format.", "FILE"),
    option(
        "--export_checkpoint",
        _PATH,
        "Write a checkpoint in upstream's format after each epoch.",
        "FILE",
    ),
    option("--export_circle", _PATH, "Write the trained model.", "FILE"),
    option(
        "--export_circleplus",
        _PATH,
        "Write the trained model with its training settings (circle+).",
        "FILE",
    ),
    option("-m --mem_poll", bool, "Report the memory use of each phase."),
    option("-v --verbose_level", int, "Accepted, but has no effect."),
    option("--output_sizes", validate_output_sizes, "Accepted, but has no effect.", "JSON"),
)
_DUMP_FORMAT = group(
    "Listing",
    option(
        "--format",
        ("text", "table", "json", "dot"),
        "The output format (default: text, as upstream's GraphDumper prints it).",
    ),
    option("--backward", bool, "Also list the loss and the backward pass."),
)
_MEMORY_ESTIMATE = group(
    "Memory estimate",
    option(
        "--batch-size", int, f"The batch size to assume (default: {settings.DEFAULT_BATCH_SIZE})."
    ),
    option(
        "--optimizer",
        _OPTIMIZER_CHOICE,
        "The optimizer to assume (default: adam).",
        "sgd|adam|adamw",
    ),
)
_INFERENCE_BATCH_SIZE = group(
    "Speed and memory",
    option("--batch-size", int, f"Samples per batch (default: {settings.DEFAULT_BATCH_SIZE})."),
)
_EVALUATION_OUTPUTS = group(
    "Output",
    option("--top-k", _POSITIVE_INT, "The K of the top-k accuracy (default: 5).", "K"),
    option(
        "--mistakes",
        _PATH,
        "List the worst samples, or write all mistakes to a .csv, .tsv or .json file.",
        "[FILE]",
        is_flag=False,
        flag_value="",
    ),
)
_PREDICTION_OUTPUTS = group(
    "Output",
    option(
        "-o --output outputs",
        _PATH,
        "Write one .npy file per output, or one .npz, .csv, .tsv or .json file for all.",
        "[NAME=]FILE",
        multiple=True,
    ),
    option(
        "--format",
        click.Choice(["yolo", "coco", "png"], case_sensitive=False),
        "Write the images and their labels into the folder -o, as data: yolo or coco for boxes "
        "and keypoints, png for masks.",
        "NAME",
    ),
    option("--timeline", bool, "List the events in long recordings, with their times."),
    option("--max-tokens", int, "The maximum length of a language model's answer (default: 256)."),
    option(
        "--plot",
        _PATH,
        "Draw some of the images with their boxes, masks or classes, as .png or .svg.",
        "FILE",
    ),
    option(
        "--loss-at",
        str,
        "Return this tensor instead of the model's outputs. Repeatable.",
        "TENSOR",
        multiple=True,
    ),
)
_MIN_SCORE = group(
    "Output",
    option(
        "--min-score",
        click.FloatRange(0, 1),
        "Drop classes and boxes with a lower score. A classifier then answers 'unknown' (default: "
        "0.3 for boxes).",
        "F",
    ),
)
_CONFIG = group(
    "Training loop",
    option(
        "--config",
        _PATH,
        "Take options from a TOML file, or from a run's --report. Flags override them.",
        "FILE",
    ),
)
_STARTER = group(
    "Starter model",
    option("-o --output", _PATH, "Write the model here, as .tflite or .circle.", "FILE"),
    option(
        "--input-size",
        parse_input_size,
        "The size of its input, in the units that the list of models shows.",
        "N|AxB",
    ),
    option("--weights", _PATH, "A folder with its downloaded files, for use offline.", "DIR"),
)
_AUDIT_OUTPUTS = group(
    "Output",
    option("-o --output", _PATH, "Write all findings as .csv, .tsv or .json.", "FILE"),
    option("--plot", _PATH, "Draw the worst findings as .png or .svg.", "FILE"),
)
_GATE = group(
    "Output",
    option(
        "--max-drop",
        click.FloatRange(min=0),
        "Exit with status 3 if the main metric or a class falls by more points, or an error grows "
        f"by more percent (default: {settings.DEFAULT_MAX_DROP:g}).",
        "POINTS",
    ),
    option("-o --output", _PATH, "Write the comparison as Markdown.", "FILE"),
    option("--report", _PATH, "Write it as JSON, with all samples that changed.", "FILE"),
)
_ADAPTER = group(
    "Data",
    option(
        "--adapter",
        _PATH,
        "First merge this LoRA adapter, from --save-adapter, into the model.",
        "FILE",
    ),
)
_MERGE_OUTPUT = group(
    "Output", option("-o --output", _PATH, "Write the merged model here (required).", "FILE")
)
_GENERATION = group(
    "Generation",
    option("--prompt", str, "The user message (default: read from standard input).", "TEXT"),
    option("--system", str, "A system message to put before it.", "TEXT"),
    option("--tools", _PATH, "A JSON list of the tools that the model may call.", "FILE"),
    option("--raw", bool, "Continue the prompt as plain text, without the chat template."),
    option("--max-tokens", int, "The maximum length of the answer (default: 256)."),
    option(
        "--temperature",
        float,
        "The sampling temperature; 0 is greedy (default: 0, or 1 with --top-k or --top-p).",
    ),
    option("--top-k", int, "Sample from the K most likely tokens.", "K"),
    option("--top-p", float, "Sample from the most likely tokens whose probabilities add up to F."),
    option("--seed", int, "The seed for sampling (default: a new one each time)."),
    option("--tokenizer", _PATH, "The tokenizer, if the model is not a .litertlm bundle.", "FILE"),
)


def _without(parameters: list[click.Parameter], *names: str) -> list[click.Parameter]:
    return [parameter for parameter in parameters if parameter.name not in names]


# The options with which `check` and `dump` describe a run that they only plan.
_PLANNED_RUN = [*_TRAINABLE_LAYERS, *_MEMORY_ESTIMATE, *_LOSS, *_SHAPE_INPUTS, *_RESOURCES]

TRAIN_PARAMETERS = [
    _OPTIONAL_MODEL,
    *_DATA,
    *_SAMPLE_WEIGHTS,
    *_VALIDATION,
    *_AUGMENTATION,
    *_TRAINING_OUTPUTS,
    *_REPORTS,
    *_CONFIG,
    *_TRAINING_LOOP,
    *_TRAINABLE_LAYERS,
    *_ADD_CLASSES,
    *_TEACHER,
    *_QUANTIZATION,
    *_STRUCTURE,
    *_BUDGETS,
    *_OPTIMIZER,
    *_LOSS,
    *_TRAINING_LOSS,
    *_RESOURCES,
    *_TRAINING_SPEED,
    *_UPSTREAM,
    *_ENTRY_POINT,
]
DUMP_PARAMETERS = [_MODEL, *_DUMP_FORMAT, *_PLANNED_RUN, *_ENTRY_POINT]
CHECK_PARAMETERS = [
    _MODEL,
    *_PLANNED_RUN,
    *_FLOAT_MODEL,
    *_TARGET,
    *_BUDGETS,
    *_without(_DATA, "inputs", "targets", "labels"),
    *_ENTRY_POINT,
]
EVAL_PARAMETERS = [
    _MODEL,
    *_DATA,
    *_SAMPLE_WEIGHTS,
    *_LOSS,
    *_EVALUATION_OUTPUTS,
    *_MIN_SCORE,
    *_REPORTS,
    *_INFERENCE_BATCH_SIZE,
    *_RESOURCES,
    *_ADAPTER,
    *_TEACHER,
    *_ENTRY_POINT,
]
PREDICT_PARAMETERS = [
    _MODEL,
    _SAMPLES,
    *_without(_DATA, "targets"),
    *_PREDICTION_OUTPUTS,
    *_MIN_SCORE,
    *_INFERENCE_BATCH_SIZE,
    *_RESOURCES,
    *_ENTRY_POINT,
]
NEW_PARAMETERS = [click.Argument(["name"], required=False), *_STARTER]
AUDIT_PARAMETERS = [
    _MODEL,
    *_DATA,
    *_without(_VALIDATION, "validation_split"),
    *_AUDIT_OUTPUTS,
    *_without(_RESOURCES, "memory_budget"),
    *_ENTRY_POINT,
]
COMPARE_PARAMETERS = [
    click.Argument(["old"], type=_PATH),
    click.Argument(["new"], type=_PATH),
    *_DATA,
    *_SAMPLE_WEIGHTS,
    *_without(_LOSS, "loss_weight"),
    *_GATE,
    *_MIN_SCORE,
    *_INFERENCE_BATCH_SIZE,
    *_without(_RESOURCES, "memory_budget"),
    *_ENTRY_POINT,
]
GENERATE_PARAMETERS = [_MODEL, *_GENERATION, *_ADAPTER, *_RESOURCES]
MERGE_PARAMETERS = [_MODEL, _ADAPTER_FILE, *_MERGE_OUTPUT]
