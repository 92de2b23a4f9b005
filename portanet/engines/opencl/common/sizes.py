"""Makes a kernel's sizes variables, for its template to use by name."""

from portanet.engines.codegen import KernelWriter


def declare(writer: KernelWriter, **sizes: int) -> list[str]:
    """Each is an argument, or in a specialized kernel, a constant of these lines."""
    texts = {name: writer.size(name, int(value)) for name, value in sizes.items()}
    return [writer.dialect().declare_index(name, text) for name, text in texts.items() if text != name]
