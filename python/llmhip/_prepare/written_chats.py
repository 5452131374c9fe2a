"""--chat-template: chats that are written out and learned whole, as any text is."""

from collections.abc import Iterator

from llmhip._base.terminal import counted
from llmhip._chat.template import BadChat, Chat
from llmhip._prepare.chat_splitting import RelatedChatSplitter
from llmhip._prepare.chats import Remarks, naming
from llmhip._prepare.splitting import Inputs
from llmhip._readers.corpus import Corpus, Document
from llmhip._records.chat_records import read_chat
from llmhip._tokenizers.tokenizer_files import TokenizerFiles


class WrittenChatSplitter(RelatedChatSplitter):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, "token")
        self._opening = TokenizerFiles(self.tokenizer.files).opening_text

    def _documents(self, corpus: Corpus) -> Iterator[Document]:
        empty, all_remarks = [], Remarks()
        for record in corpus.chats():
            with naming(record):
                chat = read_chat(record)
                _require_all_scored(chat)
                texts, remarks = self._chats.texts(chat) if chat.messages else ([], [])
            all_remarks.add(remarks, record.where)
            if texts := list(filter(None, texts)):
                self._relations.add(chat, len(texts))
            else:
                empty.append(record.where)
            for text in texts:
                corpus.counts[-1] += 1
                yield text.removeprefix(self._opening)  # which every document gets anyway
        self._notes += all_remarks.notes()
        if empty:
            self._notes.append(
                f"Skipped {counted(len(empty), 'chat')} without any message, such as {empty[0]}."
            )


def _require_all_scored(chat: Chat) -> None:
    for number, message in enumerate(chat.messages, 1):
        if message["role"] == "assistant" and (message.get("weight") == 0 or message.get("unscored")):
            raise BadChat(
                f"has a reply, message {number}, that is not to be scored, but --chat-template learns chats "
                "whole. Add --task chat."
            )
