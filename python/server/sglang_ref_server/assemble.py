"""Turns the operator's choices into an engine. No other module picks a back end."""

import hashlib
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.text import Tokenizer

from .backend import Capabilities, GroupOptions, InputError, LoadedModel, Receiver
from .checkpoint import files, tiny
from .checkpoint.metadata import read_metadata, warn_of_generation_settings
from .checkpoint.source import OutdatedCache, Source
from .config import SIM, ServerConfig, StartupError
from .engine.cache.slots import slots_for_samples
from .engine.load import Limits
from .engine.loop import Engine
from .engine.scheduler import Scheduler
from .forecast import Forecast, refuse_conflicts
from .grammar.compiler import Compiler
from .kv_origin import kv_origin
from .worker.adapters import Adapters, Slot
from .worker.deployment import Deployment
from .worker.executors import Executors
from .worker.generation.processors import import_processors
from .worker.tokenizing import TextEncoder

_log = logging.getLogger(__name__)

# This is a model's folder, its loader, and what it will be.
_Prepared = tuple[Path, Callable[[], LoadedModel], Forecast]


class Assembler:
    """Builds a process's engines at its start.

    It finds once what their workers share: files, the tokenizer, compiled grammars and threads.
    In a dry run it fetches no weights, and only `forecast` is of use.
    """

    def __init__(self, config: ServerConfig) -> None:
        self._allowed_paths = tuple(map(_allowed_folder, config.allowed_path))
        self._processors = import_processors(config.logit_processor)
        self._executors = Executors()
        self._tokenizer: Tokenizer | None = None
        self._tokenizer_folder: Path | None = None
        self._tokenizer_path = ""
        self._grammars: Compiler | None = None
        prepare = self._prepare_sim if config.model_path == SIM else self._prepare_torch
        if config.sim_model:
            prepare = self._prepare_impersonation
        try:
            self._folder, self._load, self.forecast = prepare(config)
        except OutdatedCache:
            self._folder, self._load, self.forecast = prepare(config)
        tokenizer, folder = self._tokenizer, self._tokenizer_folder
        self._encode_text = TextEncoder(tokenizer, folder) if tokenizer and folder else None

    def build(self, config: ServerConfig) -> tuple[Engine, Deployment, Adapters]:
        """Load the model, and return what a worker needs. The engine is not started yet."""
        model, tokenizer = _with_experts(self._load(), config), self._tokenizer
        refuse_conflicts(config, model.capabilities.generates, model.runner.capacity)
        if config.max_mamba_cache_size and not model.runner.capacity.state_slots:
            _log.warning(
                "ignoring --max-mamba-cache-size, since the model keeps no recurrent state"
            )
        metadata = read_metadata(self._folder, tokenizer, model.capabilities.vocab_size)
        if tokenizer and not self._grammars:
            self._grammars = Compiler(tokenizer, metadata.vocab_size, metadata.eos_token_ids)
        model_config = files.read_json(self._folder / "config.json", required=False)
        deployment = Deployment(
            config=config,
            metadata=metadata,
            capabilities=model.capabilities,
            capacity=model.runner.capacity,
            context_length=model.context_length,
            tokenizer_folder=self._tokenizer_folder,
            tokenizer_path=self._tokenizer_path,
            backend=model.facts,
            tokenizer=tokenizer,
            encode_text=self._encode_text,
            kv_layout=_kv_layout(model_config, model) if config.is_disaggregated else "",
            kv_origin=kv_origin(model, model_config) if self._allowed_paths else b"",
            grammars=self._grammars,
            processors=self._processors,
            allowed_paths=self._allowed_paths,
            executors=self._executors,
        )
        adapters = _first_adapters(config, model.capabilities)
        weights = model.capabilities.weights
        digest = weights.checksum() if weights and config.is_disaggregated else ""
        scheduler = Scheduler(deployment.capacity, _limits(deployment), tokenizer, digest)
        engine = Engine(scheduler, model.runner, overlaps=not config.disable_overlap_schedule)
        return engine, deployment, adapters

    def _prepare_sim(self, config: ServerConfig) -> _Prepared:
        from . import sim

        # sim has no files of its own, so the revision is the tokenizer's.
        flag = "--tokenizer-path" if config.tokenizer_path else "--model-path"
        source = Source(flag, _expand(config.tokenizer_path or SIM), config.revision)
        tokenizer, folder, self._tokenizer_path = _load_tokenizer(source)
        self._tokenizer, self._tokenizer_folder = tokenizer, folder
        metadata = read_metadata(folder, tokenizer, sim.vocab_size(folder, tokenizer))
        language = sim.Language(tokenizer, metadata.vocab_size, metadata.eos_token_ids)
        return folder, partial(sim.load, config, language), sim.forecast(config)

    def _prepare_impersonation(self, config: ServerConfig) -> _Prepared:
        from . import sim
        from .sim.impersonation import PROCESSOR_FILES, Impersonation

        sim.refuse_hardware_flags(config)
        name = config.model_name
        source = Source("--sim-model", _expand(SIM if name == tiny.NAME else name), config.revision)
        source.fetch_config()
        for member in (files.GENERATION_CONFIG, *PROCESSOR_FILES):
            source.member(member)
        folder = source.folder
        if config.tokenizer_path and config.tokenizer_path != name:
            source = Source("--tokenizer-path", _expand(config.tokenizer_path))
        tokenizer, self._tokenizer_folder, self._tokenizer_path = _load_tokenizer(source)
        self._tokenizer, model = tokenizer, Impersonation(folder, tokenizer, config)
        if (forecast := model.forecast()).generates:
            warn_of_generation_settings(folder)
        return folder, partial(model.load, sim.is_asynchronous(config), _join_group), forecast

    def _prepare_torch(self, config: ServerConfig) -> _Prepared:
        from .model.build import select_loader
        from .model.profiler import profiled

        source = Source("--model-path", _expand(config.model_path), config.revision)
        folder = source.folder
        source.fetch_config()
        loader = select_loader(folder, config, source.member)
        load, forecast = loader.load, loader.forecast()
        if config.dry_run:
            source.find_weights()
        else:
            forecast.check(config, forecast.least_weight_bytes)
            source.fetch_weights()
        if source.is_local:
            _refuse_unlisted_adapter(folder, config)
        if not config.is_embedding:
            warn_of_generation_settings(folder)
        if config.tokenizer_path and config.tokenizer_path != config.model_path:
            source = Source("--tokenizer-path", _expand(config.tokenizer_path))
        try:
            found = _load_tokenizer(source)
            self._tokenizer, self._tokenizer_folder, self._tokenizer_path = found
        except StartupError:  # Even without using one, the server hands it out if it can.
            if config.tokenizer_path or not config.skip_tokenizer_init:
                raise
        return folder, lambda: profiled(load(folder, self._tokenizer_folder or folder)), forecast


def _with_experts(model: LoadedModel, config: ServerConfig) -> LoadedModel:
    if not config.experts_flag:
        return model
    if model.router is None or not model.capabilities.generates:
        raise StartupError(f"{config.experts_flag} needs a mixture of experts that generates")
    from .experts.runner import with_experts

    if not config.expert_distribution_recorder_mode:
        return with_experts(model, model.router, config, None)
    if importlib.util.find_spec("torch") is None:
        raise StartupError("--expert-distribution-recorder-mode needs torch, to write its dumps")
    from .model.expert_dump import save

    return with_experts(model, model.router, config, save)


def _join_group(options: GroupOptions) -> Receiver:
    """Give sim a rank in a trainer's group. Only the rank's own process imports torch."""
    if importlib.util.find_spec("torch") is None:
        raise InputError("a broadcast needs torch, which is not installed; upload the weights")
    from .model.updates.broadcast import Group

    return Group(options, "cpu")


def _expand(name: str) -> str:
    if name == SIM:
        return os.fspath(tiny.ensure_folder(None))
    if name != tiny.NAME:
        return name
    from .model.tiny_weights import write_weights

    return os.fspath(tiny.ensure_folder(write_weights))


def _load_tokenizer(source: Source) -> tuple[Tokenizer, Path, str]:
    """Return the tokenizer, its folder, and the name under which a caller can load the same."""
    source.fetch_tokenizer()
    folder, is_named = source.folder, source.loads_by_name
    if not (folder / "tokenizer.json").exists():
        if importlib.util.find_spec("torch") is None:
            raise StartupError(f"{source.subject} has no tokenizer.json")
        from .model.build import convert_tokenizer

        folder, is_named = convert_tokenizer(folder), False
    try:
        return Tokenizer.load(folder), folder, source.name if is_named else os.fspath(folder)
    except SchedulerError as error:
        raise StartupError(str(error)) from None


def _refuse_unlisted_adapter(folder: Path, config: ServerConfig) -> None:
    """transformers applies an adapter that lies beside the weights, and real engines do not."""
    has_adapter = (folder / "adapter_config.json").exists() and any(folder.glob("adapter_model.*"))
    listed = (os.path.expanduser(_named_path(entry)[1]) for entry in config.lora_paths)
    if has_adapter and os.fspath(folder) not in map(os.path.realpath, listed):
        raise StartupError(
            f"{folder} has an adapter_config.json beside its weights; merge or move the adapter, "
            "or serve it under a name with --lora-paths"
        )


def _named_path(entry: str) -> tuple[str, str]:
    name, equals, path = entry.partition("=")
    return (name, path) if equals and not os.path.isdir(entry) else (entry, entry)


def _kv_layout(settings: Mapping[str, object], model: LoadedModel) -> str:
    backend = model.facts
    layout = (backend["dtype"], backend["device"] == "cpu", backend["ops"] == "transformers")
    if model.capabilities.routing:  # The experts travel with the KV.
        settings = {**settings, "routing": model.capabilities.routing}
    return hashlib.sha256(repr((layout, settings)).encode()).hexdigest()


def _allowed_folder(name: str) -> Path:
    if not os.path.isdir(path := os.path.expanduser(name)):
        raise StartupError(f"--allowed-path {name!r} is not a folder")
    return Path(path).resolve()


def _first_adapters(config: ServerConfig, capabilities: Capabilities) -> Adapters:
    adapters = Adapters(max(config.max_loaded_loras, len(config.lora_paths)))
    for entry in config.lora_paths:
        name, path = _named_path(entry)
        try:
            if capabilities.load_adapter is None:
                raise InputError("only real causal models take adapters")
            if not name:
                raise InputError("the name is empty")
            adapter = capabilities.load_adapter(name, Path(os.path.expanduser(path)))
            adapters.add(Slot(lora_id=name, path=path, pinned=True, adapter=adapter))
        except InputError as error:
            raise StartupError(f"--lora-paths {entry!r}: {error}") from None
    return adapters


def _limits(deployment: Deployment) -> Limits:
    config = deployment.config
    chunk, running = deployment.chunked_prefill_size, config.max_running_requests
    if slots := deployment.capacity.state_slots:
        running = min(running, slots_for_samples(slots))
    return Limits(
        max_length=deployment.max_length,
        max_running=running,
        max_queued=config.max_queued_requests,
        prefill_tokens_per_step=chunk if chunk > 0 else deployment.capacity.tokens,
        cache_prefixes=not config.disable_radix_cache,
        draft_tokens=config.speculative_num_draft_tokens if config.speculative_algorithm else 0,
    )
