"""Every option, in the groups that `--help` shows. Names match the fields of `Settings`."""

from typing import get_args

import click

from .. import settings
from ..upstream import losses
from .parsing import (
    Coded,
    ForOutput,
    byte_size,
    class_count,
    class_weights,
    group,
    numbers,
    option,
    output_sizes,
)

PATH = click.Path(readable=False)
_LOSSES = get_args(settings.LossName)
_LOSS = ForOutput(_LOSSES, losses.CODES)
_OPTIMIZER = Coded(get_args(settings.OptimizerName), {"1": "sgd", "2": "adam"})
_REDUCTION = Coded(get_args(settings.Reduction), {"1": "mean", "2": "sum"})

MODEL = click.Argument(["model"], type=PATH)
SAMPLES = click.Argument(["samples"], nargs=-1, metavar="[FILE_FOLDER_OR_TEXT]...")
OPTIONAL_MODEL = click.Argument(["model"], type=PATH, required=False, metavar="MODEL")

DATA = group(
    "Data",
    option(
        "--data",
        PATH,
        "Arrays x and y; a CSV or JSONL file; or a folder of pictures or sounds per class, or of "
        "pictures with boxes or masks. For a language model, chats or plain text.",
        "PATH",
    ),
    option(
        "--input inputs",
        PATH,
        "An .npy file for one input; repeat it for several.",
        "[NAME=]FILE",
        multiple=True,
    ),
    option(
        "--target targets",
        PATH,
        "An .npy file for one output; repeat it for several.",
        "[NAME=]FILE",
        multiple=True,
    ),
    option(
        "--label-column",
        str,
        "The CSV column with the labels: a name, or a number from 0.",
        "COLUMN",
    ),
    option(
        "--input-mean",
        numbers,
        "Inputs become (x - M) / S; one value, or one per channel.",
        "M[,M..]",
    ),
    option("--input-std", numbers, "See --input-mean.", "S[,S..]"),
    option(
        "--input-range",
        get_args(settings.InputRange),
        "What the model expects of pixels: 0..1, -1..1, 0..255 or imagenet.",
        "RANGE",
    ),
    option("--labels", PATH, "The classes' names in output order, one a line.", "FILE"),
    option(
        "--task",
        get_args(settings.TaskName),
        "The job, where model and data leave it open: "
        + ", ".join(get_args(settings.TaskName))
        + ".",
        "JOB",
    ),
    option(
        "--sample-rate",
        click.IntRange(min=1),
        "Of the waveform that the model takes, if it does not say.",
        "HZ",
    ),
    option(
        "--tokenizer", PATH, "A tokenizer.json, SentencePiece model, vocab.txt or bundle.", "FILE"
    ),
    option("--text-column", str, "The column with the texts.", "COLUMN"),
    option(
        "--sequence-length",
        click.IntRange(min=1),
        "Cut texts to so many tokens, or pack plain text into that.",
        "N",
    ),
)
ENTRY = group(
    "Data",
    option("--signature", str, "The entry point, in a file that has several.", "NAME"),
    option(
        "--state",
        str,
        "Feed this output back to this input at the next time step.",
        "INPUT=OUTPUT",
        multiple=True,
    ),
)

WEIGHTING = group(
    "Data", option("--sample-weights", PATH, "A weight per sample, as .npy or one a line.", "FILE")
)
SHAPE_INPUTS = group(
    "Data",
    option(
        "--input inputs",
        PATH,
        "The value of an input that decides shapes.",
        "NAME=FILE",
        multiple=True,
    ),
)
VALIDATION = group(
    "Data",
    option("--validation-data", PATH, "Held-out data, in any form of --data.", "PATH"),
    option("--validation-split", float, "Hold out this share of the data."),
    option("--flip", bool, "Mirror pictures at random."),
    option("--crop", bool, "Crop pictures at random."),
    option(
        "--augment",
        bool,
        "Mirror, crop and scale pictures at random, as boxes and masks are by default.",
    ),
    option(
        "--no-augment", bool, "Do not, and take a sound's loudest window in place of random ones."
    ),
)
TRAINING = group(
    "Training",
    option("--epochs", int, "Passes over the data (5, or the job's own)."),
    option("--batch-size", int, "Samples per update (32, or the job's own)."),
    option("--seed", int, "Of the shuffling and all else that is random (0)."),
    option("--no-shuffle", bool, "Keep the data's order."),
    option("--early-stop", int, "Stop after N epochs without a lower loss."),
    option(
        "--keep-best", bool, "End with the weights that had the lowest loss, the starting ones too."
    ),
)
OPTIMIZER = group(
    "Optimizer",
    option("--optimizer", _OPTIMIZER, "(adam)", "sgd|adam|adamw"),
    option(
        "--learning-rate --lr learning_rate",
        float,
        "The plain optimizer at this rate. Without it, the run chooses a recipe.",
    ),
    option("--momentum", float, "For sgd (0)."),
    option("--weight-decay", float, "Decoupled (0; adamw 0.004)."),
    option("--clip-norm", float, "Limit the norm of the whole gradient."),
    option(
        "--schedule",
        get_args(settings.ScheduleName),
        "How the rate falls to 0 over the run.",
        "NAME",
    ),
    option("--warmup", int, "Steps over which the rate rises at first."),
    option(
        "--step-scale",
        get_args(settings.StepScale),
        "rms: scale each filter's step by the size of its weights.",
    ),
    option("--head-first", int, "First train the last layer alone for N epochs."),
    option("--head-learning-rate", float, "Adam's rate for that stage (0.001)."),
)
LOSS = group(
    "Loss",
    option(
        "--loss",
        _LOSS,
        f"{', '.join(_LOSSES)}. By default from the model and the targets.",
        "[OUTPUT=]NAME",
        callback=_LOSS.settle,
        multiple=True,
    ),
    option(
        "--loss-weight", str, "That output's share of the total (1).", "OUTPUT=F", multiple=True
    ),
    option("--ignore-label", int, "Leave this class out of losses and metrics."),
    option(
        "--loss-at",
        str,
        "Use this tensor, by name or index, as the output.",
        "TENSOR",
        multiple=True,
    ),
)
LOSS_IN_TRAINING = group(
    "Loss",
    option("--reduction", _REDUCTION, "Over a batch (mean).", "mean|sum"),
    option(
        "--label-smoothing", float, "Mix this share of the uniform distribution into the labels."
    ),
    option("--class-weights", class_weights, "One weight per class, or 'balanced'.", "W,W.."),
)
SELECTION = group(
    "What trains",
    option(
        "--num-classes", class_count, "Replace the last layer with one for N classes.", "N|auto"
    ),
    option("--train-last", int, "Only the last N layers that have weights."),
    option(
        "--train",
        str,
        "Only these operators: 7, 3-12 or a name such as 'block_1*'.",
        "OPS",
        multiple=True,
    ),
    option("--freeze", str, "Not these operators.", "OPS", multiple=True),
    option("--train-bias-only", bool, "Only biases."),
    option("--add-bias", bool, "Give layers without a bias one."),
    option(
        "--lora-rank",
        int,
        "Train low-rank changes, merged on writing (8 for a language model; 0: none).",
        "R",
    ),
)
CLASSES = group(
    "What trains", option("--add-classes", bool, "Append the data's new classes to the old ones.")
)
TEACHING = group(
    "Teacher and quantizing",
    option(
        "--teacher",
        PATH,
        "A model whose outputs are the targets, with or without labels; 'self' for its own.",
        "FILE",
    ),
)
QUANTIZING = group(
    "Teacher and quantizing",
    option(
        "--quantize",
        get_args(settings.Quantizing),
        "Convert a float TFLite file to int8, int8-weights or float16, and train it like that.",
        "KIND",
    ),
)
RESULTS = group(
    "Results",
    option("--report", PATH, "Settings and figures as JSON.", "FILE"),
    option("--plot", PATH, "Curves, confusion matrix, boxes and masks as .png or .svg.", "FILE"),
)
SAVING = group(
    "Results",
    option("-o --output", PATH, "The trained model; a .zip or folder/ for an nnpackage.", "FILE"),
    option(
        "--save-adapter", PATH, "What a language model has learned, alone, as .safetensors.", "FILE"
    ),
    option("--log", PATH, "A line of JSON per step and epoch, as it happens.", "FILE"),
    option("--dequantize", bool, "Train and write a plain float32 model."),
    option("--checkpoint-dir", PATH, "Save the run here. The same command continues it.", "DIR"),
    option("--checkpoint-every", float, "Also within an epoch, after this long (300).", "SECONDS"),
)
MACHINE = group(
    "Speed and memory",
    option("--threads", int, "(the cores that the process may use)"),
    option("--backend", get_args(settings.BackendName), "(auto: native, if it was built)"),
    option("--memory-budget", byte_size, "Stay under this peak, such as 128MB.", "SIZE"),
)
SCALING = group(
    "Speed and memory",
    option("--profile", bool, "Show the time of each operator."),
    option("--distributed", bool, "Share each batch among the ranks of mpiexec."),
)
UPSTREAM = group(
    "Upstream's onert_train",
    option(
        "--load_input:raw raw_inputs",
        PATH,
        "Raw samples. The run and its output are then upstream's.",
        "FILE",
    ),
    option("--load_expected:raw raw_targets", PATH, "Raw targets.", "FILE"),
    option("--modelfile", PATH, "As MODEL.", "FILE"),
    option("--epoch upstream_epochs", int, "As --epochs."),
    option("--batch_size upstream_batch_size", int, "As --batch-size."),
    option("--learning_rate upstream_learning_rate", float, "As --learning-rate."),
    option(
        "--loss_reduction_type upstream_reduction",
        _REDUCTION,
        "1 mean, 2 sum. --loss and --optimizer take upstream's numbers too.",
        "1|2",
    ),
    option("--validation_split upstream_validation_split", float, "As --validation-split."),
    option("--num_of_trainable_ops", int, "The last N operators of any kind; -1 for all."),
    option("--metric", click.IntRange(max=0), "0 adds categorical accuracy.", "N"),
    option("--checkpoint", PATH, "Start from a checkpoint of upstream's.", "FILE"),
    option("--export_checkpoint", PATH, "Write one after each epoch.", "FILE"),
    option("--export_circle", PATH, "Write the trained model.", "FILE"),
    option("--export_circleplus", PATH, "The same, with the settings in it.", "FILE"),
    option("-m --mem_poll", bool, "Report memory per phase."),
    option("-v --verbose_level", int, "No effect."),
    option("--output_sizes", output_sizes, "No effect.", "JSON"),
)
DUMP = group(
    "Listing",
    option("--format", ("text", "table", "json", "dot"), "(text: upstream's GraphDumper lines)"),
    option("--backward", bool, "Add the loss and the backward steps."),
)
PLANNING = group(
    "Planned run",
    option("--batch-size", int, "(32)"),
    option("--optimizer", _OPTIMIZER, "(adam)", "sgd|adam|adamw"),
)
BATCHING = group("Speed and memory", option("--batch-size", int, "Samples at a time (32)."))
TOP_K = group(
    "Results",
    option("--top-k", click.IntRange(min=1), "Also count hits among the best K classes (5).", "K"),
    option(
        "--mistakes",
        PATH,
        "List the samples that it gets wrong, worst first; all of them in a .csv or .json file.",
        "[FILE]",
        is_flag=False,
        flag_value="",
    ),
)
PREDICTIONS = group(
    "Results",
    option(
        "-o --output outputs",
        PATH,
        "An .npy file per output, or one .npz, .csv, .tsv or .json file for all.",
        "[NAME=]FILE",
        multiple=True,
    ),
    option("--min-score", click.FloatRange(0, 1), "Leave out boxes below this score (0.3).", "F"),
    option(
        "--plot",
        PATH,
        "Sample pictures with their boxes, masks or classes, as .png or .svg.",
        "FILE",
    ),
    option("--loss-at", str, "Give this tensor instead of the outputs.", "TENSOR", multiple=True),
)
ADAPTER = click.Argument(["adapter"], type=PATH)
ADAPTING = group(
    "Data",
    option(
        "--adapter", PATH, "First merge this file of --save-adapter into its base model.", "FILE"
    ),
)
MERGED = group("Results", option("-o --output", PATH, "The model with the adapter in it.", "FILE"))
GENERATING = group(
    "Answer",
    option("--prompt", str, "The user's message. Without it, standard input is read.", "TEXT"),
    option("--system", str, "A system message ahead of it.", "TEXT"),
    option("--raw", bool, "Continue the text as it is, without the chat template."),
    option("--max-tokens", int, "The longest answer (256)."),
    option("--temperature", float, "Sample; 0 always takes the likeliest token (0)."),
    option("--top-k", int, "Sample among the K likeliest tokens.", "K"),
    option("--top-p", float, "Sample among the likeliest tokens that have this share."),
    option("--seed", int, "Makes sampling repeat."),
    option("--tokenizer", PATH, "For a model that is no bundle.", "FILE"),
)
