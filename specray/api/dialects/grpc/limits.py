"""The limits on a request's size and items, for protobuf messages."""

import functools
from collections.abc import Mapping

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from specray.api.limits import MAX_ITEMS, MAX_KEYS, check_counts, check_size
from specray.errors import InvalidRequestError

_ID_FIELDS = "prompt_token_ids", "token_ids"


def parse_within_limits(kind: type[Message], content: bytes) -> Message:
    """Parsing can take fifteen times the content's size, so what can be is checked before it."""
    check_size(len(content))
    if len(content) <= MAX_ITEMS:
        return kind.FromString(content)
    outline = _outline(kind.DESCRIPTOR).FromString(content)
    check_counts(sum(len(items) for _, items in outline.ListFields()), 0)
    del outline
    return kind.FromString(content)


def check_items(request: Message) -> None:
    """Counts as for the same request in JSON, and before a repeated field's items are read."""
    num_items, num_ids, unread = 0, 0, [[request]]
    while unread:
        for message in unread.pop():
            for field, value in message.ListFields():
                length = len(value) if field.is_repeated else 0
                is_ids = field.name in _ID_FIELDS
                num_ids += length if is_ids else 0
                num_items += 2 if is_ids else 2 + length
                if isinstance(value, Mapping):
                    if length > MAX_KEYS:
                        raise InvalidRequestError(f"{field.name} has more than {MAX_KEYS:,} keys")
                elif field.message_type:
                    unread.append(value if field.is_repeated else [value])
            check_counts(num_items, num_ids)


@functools.cache
def _outline(descriptor: Descriptor) -> type[Message]:
    """A type that reads the repeated messages in this one as bytes, and nothing else."""
    file = FileDescriptorProto(name="outline.proto")
    outline = file.message_type.add(name="Outline")
    for field in descriptor.fields:
        if field.is_repeated and field.message_type:
            outline.field.add(
                name=field.name,
                number=field.number,
                type=FieldDescriptorProto.TYPE_BYTES,
                label=FieldDescriptorProto.LABEL_REPEATED,
            )
    pool = DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Outline"))
