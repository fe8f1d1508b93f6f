"""The RPCs that add, remove and list the corpora of n-gram speculation. A failure is a reply."""

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end import corpora
from ...worker.worker import Worker


async def add(worker: Worker, message: pb.AddExternalCorpusRequest) -> pb.AddExternalCorpusResponse:
    reply = await corpora.add(
        worker.corpora,
        message.corpus_id,
        message.file_path if message.HasField("file_path") else None,
        message.documents.items if message.HasField("documents") else None,
        has_token_chunks=bool(message.token_chunks.items),
    )
    return pb.AddExternalCorpusResponse(**reply)


async def remove(
    worker: Worker, message: pb.RemoveExternalCorpusRequest
) -> pb.RemoveExternalCorpusResponse:
    return pb.RemoveExternalCorpusResponse(**corpora.remove(worker.corpora, message.corpus_id))


async def listing(
    worker: Worker, _: pb.ListExternalCorporaRequest
) -> pb.ListExternalCorporaResponse:
    return pb.ListExternalCorporaResponse(**corpora.listing(worker.corpora))
