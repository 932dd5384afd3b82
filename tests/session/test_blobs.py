from copy import deepcopy
from random import Random

import pytest

from turnwire import v1 as pb
from turnwire_server.session.blobs import MAX_EVENT_BYTES, blob_data, for_readers
from turnwire_server.session.content import data_of


def block_of(random):
    size = random.choice([10, MAX_EVENT_BYTES // 4, MAX_EVENT_BYTES // 2, MAX_EVENT_BYTES + 1])
    document = pb.Document(media_type="application/pdf", data=b"d" * 100, extracted_text="é" * (size // 2))
    image = pb.Image(media_type="image/png", data=random.randbytes(size))
    return random.choice([pb.Block(text="é" * (size // 2)), pb.Block(image=image), pb.Block(document=document)])


@pytest.mark.parametrize("seed", range(40))
def test_an_event_fits_once_its_largest_blocks_are_blobs_and_one_that_fits_is_whole(seed):
    random = Random(seed)
    content = [block_of(random) for _ in range(random.randint(1, 4))]
    result = pb.ToolResult(content=content, details_json="1" * random.choice([0, MAX_EVENT_BYTES // 2]))
    whole = pb.Event(sequence=7, tool_ended=pb.ToolEnded(result=result))

    sent = for_readers(deepcopy(whole))

    assert sent.ByteSize() <= MAX_EVENT_BYTES
    assert (sent == whole) == (whole.ByteSize() <= MAX_EVENT_BYTES)
    for place, (block, original) in enumerate(zip(sent.tool_ended.result.content, content, strict=True)):
        if block != original:
            assert (block.blob.blob_id, block.blob.size_bytes) == (f"7.{place}", len(data_of(original)))
            assert blob_data(whole, place) == data_of(original)
            assert original.ByteSize() > 1000
