from tgplug.storage.tensors import to_pieces


def to_bytes(tensors):
    return b"".join(to_pieces(tensors))
