"""Writes tiny GGUF files with the `gguf` package."""

import gguf


def write_gguf(path, metadata, tensors=None, **options):
    """A tensor is an array, or its bytes and their GGML type. `options` are the writer's."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, int) and not isinstance(value, bool):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
