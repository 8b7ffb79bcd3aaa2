"""The script that `advise_config` prints: a whole training loop that takes the step that was priced."""

from pathlib import Path

from ddpsim.data.plan import Plan
from ddpsim.data.recipe import AUTOCAST_TYPES, Recipe, applying_code
from ddpsim.data.settings import BASELINE, BucketSettings, spelled_keywords
from ddpsim.strategies import STRATEGIES
from ddpsim_torch.measure.estimation.config_estimator import ConfigEstimator
from ddpsim_torch.measure.estimation.hugging_face import Architecture

_START = """\
# Start it with torchrun on {world_size} rank(s). It trains random weights on random tokens: bring your own of both.
{imports}

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)  # every rank starts from the same weights"""


def training_script(estimator: ConfigEstimator, recipe: Recipe, plan: Plan) -> str:
    """It uses stock PyTorch wherever that can take the step."""
    settings, workload = plan.settings, plan.workload
    is_stock = STRATEGIES[plan.strategy].is_stock and not settings.deterministic
    shards_in_place = is_stock and plan.strategy != BASELINE
    ddp_kwargs = settings.stock_ddp_kwargs(workload) if is_stock and "compression" not in settings.keywords else None
    weight_bytes = workload.size_bytes + sum(each.size_bytes for each in workload.frozen)
    on_meta = shards_in_place and weight_bytes > (plan.peak_memory_bytes or 0)

    kind = "fused" if recipe.optimizer == "adamw-fused" else "foreach"
    trained = "[p for p in model.parameters() if p.requires_grad]" if recipe.lora_rank else "model.parameters()"
    optimizer = f"optimizer = torch.optim.AdamW({trained}, lr=1e-5, {kind}=True)"
    imports, clip = [], "torch.nn.utils.clip_grad_norm_(model.parameters()"
    if shards_in_place:
        pasted = plan.code().replace('init_device_mesh("cuda"', "init_device_mesh(device.type").splitlines()
        imports = [line for line in pasted if line.startswith("from ")]
        strategy = [line for line in pasted if line and not line.startswith(("from ", "import "))]
        strategy += [*(_filled_in(recipe) if on_meta else []), optimizer]
    elif ddp_kwargs is not None:
        strategy = [
            f"model = torch.nn.parallel.DistributedDataParallel(model{spelled_keywords(ddp_kwargs)})",
            optimizer,
        ]
    else:
        arguments = ', ddpsim.Plan.load("plan.json"))  # which advise -o plan.json writes'
        if isinstance(settings, BucketSettings):
            arguments = f"{spelled_keywords({'strategy': plan.strategy} | settings.run_keywords)})"
        strategy = [optimizer, f"model, optimizer = ddpsim.prepare(model, optimizer{arguments}"]
        clip = "ddpsim.clip_grad_norm_(model"

    skips_sync = isinstance(settings, BucketSettings) and workload.accumulation_steps > 1
    uses_ddpsim = bool(applying_code(recipe.keywords)) or not (shards_in_place or ddp_kwargs is not None)
    packages = {"contextlib": skips_sync, "os": True, "ddpsim": uses_ddpsim, "peft": recipe.lora_rank}
    imports = [
        *(f"import {name}" for name, used in packages.items() if used),
        "import torch",
        "import transformers",
        *imports,
    ]
    start = _START.format(world_size=plan.cluster.world_size, imports="\n".join(imports))
    loop = _loop(estimator.architecture, recipe, workload.accumulation_steps, clip, skips_sync)
    return "\n\n".join([start, *map("\n".join, [_model(estimator, recipe, on_meta), strategy, loop])])


def _model(estimator: ConfigEstimator, recipe: Recipe, on_meta: bool) -> list[str]:
    architecture, dtype = estimator.architecture, "bfloat16" if recipe.precision == "bf16-weights" else "float32"
    if architecture.source is None:
        lines = [f"config = transformers.AutoConfig.for_model(**{architecture.fields!r})"]
    else:
        source = Path(architecture.source)
        name = str(source.resolve()) if source.exists() else architecture.source
        lines = [f"config = transformers.AutoConfig.from_pretrained({name!r})"]
    if architecture.drops_outer_config:
        lines.append("config = config.text_config")
    lines += [f"config.{key} = {value!r}" for key, value in architecture.overrides.items()]

    if architecture.takes_labels:
        built = [f"model = transformers.AutoModelFor{architecture.head}.from_config(config, dtype=torch.{dtype})"]
    else:
        built = [f"model = transformers.{architecture.head}(config).to(torch.{dtype})"]
    if architecture.unties_head:
        built += ["head = model.get_output_embeddings()", "head.weight = torch.nn.Parameter(head.weight.clone())"]
    built += [f"model.base_model.{name} = None" for name in architecture.dropped_parts]
    if recipe.lora_rank:
        keywords = spelled_keywords(estimator.lora_keywords(recipe)).removeprefix(", ")
        built.append(f"model = peft.get_peft_model(model, peft.LoraConfig({keywords}))")
    place = 'torch.device("meta"):  # the whole model would not fit on one GPU' if on_meta else "device:"
    lines += [f"with {place}", *(f"    {line}" for line in built)]
    if changes := applying_code(recipe.keywords):
        lines.append(changes)
    if recipe.precision == "tf32":
        lines.append('torch.set_float32_matmul_precision("high")')
    return lines


def _filled_in(recipe: Recipe) -> list[str]:
    lines = [
        "model.to_empty(device=device)",
        "model.initialize_weights()  # or load them by torch.distributed.checkpoint",
    ]
    if recipe.lora_rank:
        lines += [
            "for name, weight in model.named_parameters():",
            '    if ".lora_B." in name:',
            "        torch.nn.init.zeros_(weight)",
        ]
    return lines


def _loop(architecture: Architecture, recipe: Recipe, steps: int, clip: str, skips_sync: bool) -> list[str]:
    if not architecture.takes_labels:
        loss = "loss = model(input_ids=tokens)[0].mean()"
    elif architecture.head == "SequenceClassification":
        labels = "tokens[:, 0] % config.num_labels" if architecture.config.num_labels > 1 else "tokens[:, 0] / 1e4"
        loss = f"loss = model(input_ids=tokens, labels={labels}).loss"
    else:
        labels = "tokens % config.num_labels" if architecture.head == "TokenClassification" else "tokens"
        loss = f"loss = model(input_ids=tokens, labels={labels}).loss"
    microbatch = [loss]
    if dtype := AUTOCAST_TYPES.get(recipe.precision):
        microbatch = [f"with torch.autocast(device.type, torch.{dtype}):", *_indented(microbatch)]
    scales = recipe.precision == "fp16"
    share = f"(loss / {steps})" if steps > 1 else "loss"
    microbatch.append(f"scaler.scale({share.strip('()')}).backward()" if scales else f"{share}.backward()")
    if skips_sync:
        context = f"model.no_sync() if microbatch < {steps - 1} else contextlib.nullcontext()"
        microbatch = [f"with {context}:", *_indented(microbatch)]
    shape = (recipe.batch, recipe.seq)
    microbatch.insert(0, f"tokens = torch.randint({architecture.text_config.vocab_size}, {shape}, device=device)")

    step = [f"for microbatch in range({steps}):", *_indented(microbatch)] if steps > 1 else microbatch
    if recipe.max_grad_norm is not None:
        step += [*(["scaler.unscale_(optimizer)"] if scales else []), f"{clip}, {recipe.max_grad_norm!r})"]
    step += ["scaler.step(optimizer)", "scaler.update()"] if scales else ["optimizer.step()"]
    step += ["optimizer.zero_grad()", 'print(f"step {step}: loss {loss.item():.3f}")']
    return [
        "torch.manual_seed(1 + torch.distributed.get_rank())",
        *(["scaler = torch.amp.GradScaler(device.type)"] if scales else []),
        "for step in range(3):",
        *_indented(step),
        "torch.distributed.destroy_process_group()",
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
