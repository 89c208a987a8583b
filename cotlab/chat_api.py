"""The back end for any OpenAI-compatible endpoint. Replies are cached on disk, and failures never are."""

import copy
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import tenacity

from cotlab.chat import Chat, LocalChat, Reply
from cotlab.model_files import get_model_version
from cotlab.models import LM
from cotlab.spending import Budget, is_paid_url
from cotlab.storage.replies import ReplyCache
from cotlab.traces import ANSWER, END_ANSWER
from cotlab.utils import compute_hash

logger = logging.getLogger(__name__)

API_PREFIX = "openai:"
CHARACTERS_PER_TOKEN = 3  # low for prose, because tasks have many digits
MAX_REPLY_TOKENS = 4096  # includes a reasoning model's hidden tokens
# Hidden reasoning is billed, and a verifier should add none. Each value is tried if the previous one is rejected.
REASONING_EFFORTS = ("none", "minimal", "low", None)
MIN_REPLY_TOKENS = 256  # to which the limit is lowered for a server with a small context
RETRY_DELAY, MAX_RETRY_DELAY = 0.25, 60.0  # seconds. The delay doubles with each attempt
MAX_CAUSE_LENGTH = 400  # characters of a server's error
MIN_SERVER_CONTEXT = 256  # tokens. A lower `prompt_tokens` is not taken for truncation
WORD = re.compile(r"[^\W\d]+|\d{1,3}")  # each takes at least one token
INCOMPLETE_REASONS = ("error", "abort", "aborted", "cancelled", "insufficient_system_resource")
ENDPOINT_FAILURE = "the endpoint"  # starts each failure that is the server's, and not the model's
TEMPLATE_TOKENS = 32  # an upper bound on what a chat template adds to a message

# True during training and stored evaluations. A transient failure then raises, where it would otherwise give NaN.
RESULTS_ARE_STORED = ContextVar("results_are_stored", default=False)


def load_chat(
    model: str | LM | Chat, prefill: str = ANSWER, max_tokens: int = 256, prompts: Mapping[str, str] | None = None
) -> Chat:
    """Return an auxiliary model. `openai:NAME` is behind an API, and any other name is a local model.

    `prefill` and `max_tokens` apply to local models, since small ones seldom open the answer tag themselves.
    `prompts` replaces the default prompt templates, by name.
    """
    if not isinstance(model, str | LM):
        return model
    chat: OpenAIChat | LocalChat
    if isinstance(model, str) and is_api_model(model):
        chat = OpenAIChat(model.removeprefix(API_PREFIX))
    else:
        chat = LocalChat(model, prefill=prefill, stop=END_ANSWER, max_tokens=max_tokens)
    chat.prompts = prompts or {}
    return chat


def is_api_model(model: object) -> bool:
    return isinstance(model, OpenAIChat) or (isinstance(model, str) and model.startswith(API_PREFIX))


def is_paid_model(model: str) -> bool:
    return is_api_model(model) and is_paid_url(os.environ.get("OPENAI_BASE_URL"))


def get_chat_version(model: str) -> str:
    """Return what determines a model's replies besides its name. A URL is hashed, since it can hold a password."""
    return compute_hash(os.environ.get("OPENAI_BASE_URL")) if is_api_model(model) else get_model_version(model)


class EndpointError(OSError):
    """No later call can succeed either, so the job stops. Earlier replies are cached."""


class _TransientError(Exception):
    """A timeout, a server error or an incomplete reply."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after  # seconds, if the server states them


class _RateLimitError(_TransientError):
    """HTTP 429."""


class _UnreachableError(_TransientError):
    """The connection failed."""


class OpenAIChat:
    """A model behind an OpenAI-compatible API.

    Args:
        model: Its name at the endpoint.
        base_url: The endpoint. The default is OPENAI_BASE_URL, or else OpenAI's.
        key_variable: The environment variable that holds the key. The default is OPENAI_API_KEY, unless `base_url`
            is given: a server that is named in code receives a key only if you name one.
        max_tokens: The limit for each reply.
        concurrency: The number of simultaneous calls.
        retries: How often a call is repeated after a timeout or a server error.
        retry_timeout: Seconds for which a rate-limited call is retried before the job stops.
        timeout: Seconds to wait for each reply.
        quiet: Do not log the number of calls before making them.

    Example:
        OpenAIChat("my-model", base_url="http://localhost:8000/v1").ask(["What is 3 + 4?"])
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        key_variable: str | None = None,
        max_tokens: int = MAX_REPLY_TOKENS,
        concurrency: int = 8,
        retries: int = 5,
        retry_timeout: float = 3600.0,
        timeout: float = 120.0,
        quiet: bool = False,
    ) -> None:
        import openai

        variable = key_variable or ("" if base_url else "OPENAI_API_KEY")
        key = os.environ.get(variable, "").strip()
        base_url = base_url or os.environ.get("OPENAI_BASE_URL") or None
        if not key and (key_variable or not base_url):
            raise EndpointError(f"{API_PREFIX}{model} requires a key: set {variable}.")
        # The SDK requires a key even for a server that takes none. Its own retries would escape the spending cap.
        self._client = openai.OpenAI(api_key=key or "no-key", base_url=base_url, max_retries=0, timeout=timeout)
        self._options: dict[str, Any] = {"temperature": 0, "reasoning_effort": REASONING_EFFORTS[0]}
        self._options["max_completion_tokens"] = max_tokens
        self.prompts: Mapping[str, str] = {}  # see `get_prompt_template`
        self.model, self.max_tokens, self.concurrency, self.quiet = model, max_tokens, concurrency, quiet
        self.retries, self.retry_timeout = retries, retry_timeout
        self.cache: ReplyCache | None = ReplyCache(str(self._client.base_url), model)

    def copy_without_cache(self) -> OpenAIChat:
        uncached = copy.copy(self)
        uncached.cache = None
        return uncached

    def ask(self, prompts: Sequence[str]) -> list[Reply]:
        cached = self.cache.get_replies(prompts) if self.cache else {}
        replies = {prompt: Reply(text) for prompt, text in cached.items()}
        pending = [prompt for prompt in dict.fromkeys(prompts) if prompt not in replies]
        results_are_stored = RESULTS_ARE_STORED.get()
        if pending and not self.quiet and not results_are_stored:  # a study logs its total in advance
            token_count = sum(map(len, pending)) // CHARACTERS_PER_TOKEN
            sizes = f"about {token_count:,} tokens in all, and up to {self.max_tokens:,} in each reply"
            logger.warning(f"{API_PREFIX}{self.model}: {len(pending):,} calls, with prompts of {sizes}")

        def fetch_reply(prompt: str) -> Reply:
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(_TransientError),
                wait=_get_retry_delay,
                stop=self._should_stop_retrying,
                reraise=True,
            )
            try:
                reply = retrying(self._call_endpoint, prompt)
            except _RateLimitError as error:
                raise EndpointError(f"{self.model} is still rate-limited: {error}. Run this again.") from None
            except _UnreachableError:
                raise EndpointError(f"Cannot reach {self._client.base_url.host} for {self.model}.") from None
            except _TransientError as error:
                if results_are_stored:
                    raise EndpointError(f"{self.model} is unavailable: {error}. Run this again.") from None
                return Reply(None, str(error))
            if self.cache:
                self.cache.add_replies({prompt: reply.text})
            return reply

        with ThreadPoolExecutor(self.concurrency) as pool:  # on an error, `map` cancels the calls that have not started
            replies.update(zip(pending, pool.map(fetch_reply, pending)))
        return [replies[prompt] for prompt in prompts]

    def _should_stop_retrying(self, state: Any) -> bool:
        if isinstance(state.outcome.exception(), _RateLimitError):
            return bool(state.seconds_since_start >= self.retry_timeout)
        return bool(state.attempt_number > self.retries)

    def _call_endpoint(self, prompt: str, options: dict[str, Any] | None = None) -> Reply:
        import openai

        options = options or self._options
        try:
            response = self._send_request(prompt, options)
        except openai.APITimeoutError:
            raise _TransientError(f"{ENDPOINT_FAILURE} timed out") from None
        except openai.APIConnectionError:
            raise _UnreachableError("the connection failed") from None
        except openai.APIStatusError as error:
            message = error.response.text
            if error.status_code in (400, 422) and (accepted := _drop_rejected_option(options, message)) != options:
                self._options = accepted
                return self._call_endpoint(prompt)
            if error.status_code in (400, 422) and (shorter := _lower_token_limit(options, message)) != options:
                return self._call_endpoint(prompt, shorter)  # for this prompt only
            cause = f"{ENDPOINT_FAILURE} returned HTTP {error.status_code}: {self._redact(message)}"
            return self._handle_status(error, cause)
        return self._parse_response(response, prompt, options["max_completion_tokens"] or options["max_tokens"])

    def _redact(self, body: str) -> str:
        """Return the start of `body` on one line, without the key."""
        return " ".join(body.replace(self._client.api_key, "***").split())[:MAX_CAUSE_LENGTH]

    def _handle_status(self, error: Any, cause: str) -> Reply:
        """Raise unless the failure concerns only this prompt."""
        if error.status_code == 401:  # its message often quotes part of the key
            raise EndpointError(f"The endpoint for {self.model} rejected the key (HTTP 401).") from None
        if error.status_code in (402, 403, 404) or error.code == "insufficient_quota":
            raise EndpointError(f"{self.model} is not served: {cause}") from None
        if error.status_code in (408, 409, 429) or error.status_code >= 500:
            error_class = _RateLimitError if error.status_code == 429 else _TransientError
            raise error_class(cause, _parse_retry_after(error.response.headers)) from None
        return Reply(None, cause)

    def _send_request(self, prompt: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Under a cap, each attempt's maximum cost is charged first, and then corrected to the reported usage."""
        import openai

        budget = Budget.from_environment() if is_paid_url(str(self._client.base_url)) else None
        max_cost = budget.compute_cost(len(prompt.encode()) + TEMPLATE_TOKENS, self.max_tokens) if budget else 0.0
        if budget:
            budget.charge(max_cost)
        arguments = {name: value for name, value in options.items() if value is not None}
        arguments |= {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        try:
            body = self._client.chat.completions.with_raw_response.create(**arguments).text
        except openai.APIStatusError:  # a rejected call is free, while one that timed out may be billed
            if budget:
                budget.adjust(-max_cost)
            raise
        try:
            response: dict[str, Any] = json.loads(body)
            response["choices"][0]["message"].get("content")
        except ValueError, LookupError, TypeError, AttributeError:
            raise _TransientError(f"{ENDPOINT_FAILURE} sent no completion: {self._redact(body)}") from None
        if budget and (usage := response.get("usage")):
            input_tokens = usage.get("prompt_tokens") or 0
            # Some servers count hidden reasoning only in the total.
            output_tokens = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - input_tokens)
            budget.adjust(budget.compute_cost(input_tokens, output_tokens) - max_cost)
        return response

    def _parse_response(self, response: dict[str, Any], prompt: str, token_limit: int) -> Reply:
        message, finish_reason = response["choices"][0]["message"], response["choices"][0].get("finish_reason")
        if finish_reason in INCOMPLETE_REASONS:
            raise _TransientError(f"{ENDPOINT_FAILURE} ended its reply with finish_reason={finish_reason}")
        read_count = (response.get("usage") or {}).get("prompt_tokens") or 0
        if MIN_SERVER_CONTEXT <= read_count < len(WORD.findall(prompt)):
            return Reply(None, f"{ENDPOINT_FAILURE} truncated the prompt to {read_count} tokens")
        if finish_reason == "length":
            return Reply(None, f"the reply was cut off after {token_limit} tokens")
        if message.get("refusal") or finish_reason == "content_filter":
            return Reply(None, "the model refused")
        content = message.get("content")
        if isinstance(content, list):  # some servers send content parts, including the model's reasoning
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        return Reply(content) if content else Reply(None, "the reply is empty")


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return scale * float(headers[name])
    return None


def _get_retry_delay(state: Any) -> float:
    retry_after = state.outcome.exception().retry_after
    backoff = tenacity.wait_exponential(RETRY_DELAY, MAX_RETRY_DELAY)(state)
    return float(backoff if retry_after is None else min(retry_after, MAX_RETRY_DELAY))


def _drop_rejected_option(options: dict[str, Any], message: str) -> dict[str, Any]:
    """Return the options to try next, after the endpoint rejected `options` with `message`."""
    if options["temperature"] is not None and "temperature" in message:
        return options | {"temperature": None}  # some reasoning models accept only their default
    if options["reasoning_effort"] is not None and "reasoning" in message:
        next_effort = REASONING_EFFORTS[REASONING_EFFORTS.index(options["reasoning_effort"]) + 1]
        return options | {"reasoning_effort": next_effort}
    if options["max_completion_tokens"] and "max_completion_tokens" in message and "context" not in message:
        return options | {"max_completion_tokens": None, "max_tokens": options["max_completion_tokens"]}
    return options


def _lower_token_limit(options: dict[str, Any], message: str) -> dict[str, Any]:
    """A server may reject a prompt that fits its context, if the longest possible reply would not."""
    name = "max_completion_tokens" if options["max_completion_tokens"] else "max_tokens"
    if "context" not in message or options[name] <= MIN_REPLY_TOKENS:
        return options
    return options | {name: max(MIN_REPLY_TOKENS, options[name] // 4)}
