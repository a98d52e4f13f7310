"""Opens a session on the providers that were asked for, or refuses. Left alone, ONNX Runtime falls back to its CPU."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.render.text import counted, first_line

CPU_PROVIDER, WEBGPU_PROVIDER = "CPUExecutionProvider", "WebGpuExecutionProvider"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_OR_THE_CPU = f"or give providers=[{CPU_PROVIDER!r}] to test the CPU"


def check_installed(runtime: ModuleType, options: Mapping[str, Any]) -> None:
    if WEBGPU_PROVIDER in _named_providers(options) and WEBGPU_PROVIDER not in runtime.get_available_providers():
        _register_webgpu(runtime)
    installed = list(runtime.get_available_providers())
    if hasattr(runtime, "get_ep_devices"):  # plug-ins
        installed += [device.ep_name for device in runtime.get_ep_devices() if device.ep_name not in installed]
    for name in _named_providers(options):
        if name not in installed:
            raise InspectorError(
                f"this ONNX Runtime has no {name}, only {', '.join(installed)}; "
                "install the package that brings it, or choose one of those"
            )


def _register_webgpu(runtime: ModuleType) -> None:
    """It comes as a plug-in, which offers its provider only if it finds a device."""
    library = optional_module("onnxruntime_ep_webgpu", "webgpu").get_library_path()
    runtime.register_execution_provider_library("webgpu", library)
    if WEBGPU_PROVIDER not in runtime.get_available_providers():
        runtime.unregister_execution_provider_library("webgpu")
        raise InspectorError(
            f"{WEBGPU_PROVIDER} finds no GPU; install a Vulkan driver as docs/litert.md says, {_OR_THE_CPU}"
        )


def fallback_notes(session: Any, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Says which nodes stayed on the CPU, if another provider was asked for."""
    if not (accelerator_of(options) and hasattr(session, "get_provider_graph_assignment_info")):
        return ()
    parts = session.get_provider_graph_assignment_info()
    left = Counter(node.op_type for part in parts if part.ep_name == CPU_PROVIDER for node in part.get_nodes())
    listed = ", ".join(f"{count} {op}" for op, count in left.most_common())
    return (f"{counted(left.total(), 'node')} stayed on {CPU_PROVIDER}: {listed}.",) if left else ()


def open_session(runtime: ModuleType, model: Path | bytes, options: Mapping[str, Any]) -> Any:
    accelerator = accelerator_of(options)
    settings = {**options, "enable_fallback": False}
    can_list_nodes = hasattr(runtime.InferenceSession, "get_provider_graph_assignment_info")
    if accelerator and can_list_nodes:
        settings["sess_options"] = _recording_assignment(options.get("sess_options") or runtime.SessionOptions())
    try:
        session = runtime.InferenceSession(model, **settings)
    except (ValueError, RuntimeError) as error:  # those that it would fall back on; a bad model raises others
        if not accelerator:
            raise
        raise InspectorError(
            f"{accelerator} did not start ({first_line(error)}); check its options and libraries, {_OR_THE_CPU}"
        ) from error
    session.disable_fallback()

    started = session.get_providers()
    missing = [name for name in _named_providers(options) if name not in started]
    if accelerator and started == [CPU_PROVIDER]:
        missing.append(accelerator)
    if missing:
        raise InspectorError(
            f"{missing[0]} did not start, and ONNX Runtime fell back to {started[0]}; "
            "its log may name a missing driver or library, and a plug-in must be given through sess_options. "
            f"Fix that, {_OR_THE_CPU}"
        )
    if accelerator and can_list_nodes:
        working = {part.ep_name for part in session.get_provider_graph_assignment_info()}
        if working == {CPU_PROVIDER}:
            raise InspectorError(
                f"{accelerator} took none of the model's operators, so all would run on {CPU_PROVIDER}; "
                f"check its log, and which operators, types and shapes it supports, {_OR_THE_CPU}"
            )
    return session


def _named_providers(options: Mapping[str, Any]) -> list[str]:
    providers = options.get("providers") or []
    if isinstance(providers, str):
        raise InspectorError(f"providers is a string; give a list, such as providers=[{providers!r}]")
    names = []
    for provider in providers:
        match provider:
            case str(name) | tuple((str(name), dict())):
                names.append(name)
            case _:
                raise InspectorError(f"{provider!r} is not a provider; give its name, or a tuple (name, options)")
    return names


def accelerator_of(options: Mapping[str, Any]) -> str | None:
    """What to call the first choice of provider, unless that is the CPU's."""
    names = _named_providers(options)
    if names and names[0] != CPU_PROVIDER:
        return names[0]
    session_options = options.get("sess_options")
    if not names and session_options is not None and getattr(session_options, "has_providers", bool)():
        return "the provider in sess_options"  # which does not tell its name
    return None


def _recording_assignment(session_options: Any) -> Any:
    """Session options cannot be copied, so this adds an entry to the user's own. It changes no result."""
    try:
        is_set = session_options.get_session_config_entry(_RECORD_ASSIGNMENT) == "1"
    except RuntimeError:
        is_set = False
    if not is_set:  # setting it twice logs a warning
        session_options.add_session_config_entry(_RECORD_ASSIGNMENT, "1")
    return session_options
