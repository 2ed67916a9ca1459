"""The command that lists dead letters and sends them again."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from rankstream.cli.options import Json, with_settings
from rankstream.cli.output import print_json, print_table
from rankstream.options.values import time_ms

if TYPE_CHECKING:
    from rankstream.stream.settings import Settings

_CODES = (
    "invalid_request",
    "unknown_algorithm",
    "invalid_event",
    "invalid_feedback",
    "audit_too_large",
    "invalid_row",
    "schema_unavailable",
)


@with_settings("brokers", "prefix", "kafka")
def dead_letters(
    settings: "Settings",
    letters: Annotated[
        list[str] | None,
        Argument(metavar="[LETTER]...", help="List only these dead letters, each as PARTITION:OFFSET."),
    ] = None,
    code: Annotated[str | None, Option(help="List only the dead letters with this error code.")] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="List only the dead letters from this time on.")] = None,
    resend: Annotated[bool, Option("--resend", help="Send the listed requests to the workers again.")] = False,
    json: Json = False,
) -> None:
    """List the messages that workers refused, and why. `tail dead-letters` shows their content.

    With --resend, exits with 1 if any that is listed cannot be sent.

    Example: rankstream dead-letters --code unknown_algorithm --since 2026-12-30T08:00Z --resend
    """
    from rankstream.features.errors import RankstreamError, suggest
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.tools import dead_letters as topic

    since_ms = time_ms(since, "--since") or 0
    cluster = Kafka(settings)
    found = sorted((letter for letter, _ in topic.read_letters(cluster)), key=lambda letter: letter.timestamp)
    if code and code not in _CODES:
        raise RankstreamError(f"no dead letter can have the code {code!r}; {suggest(code, _CODES)}")
    listed = [
        letter
        for letter in found
        if code in (None, letter.code) and letter.timestamp >= since_ms and (not letters or letter.letter in letters)
    ]
    absent = set(letters or ()) - {letter.letter for letter in listed}
    if absent:
        raise RankstreamError(f"there is no such dead letter: {', '.join(sorted(absent))}")
    if json:
        for letter in listed:
            print_json(letter)
    elif listed:
        times = (time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(letter.timestamp / 1000)) for letter in listed)
        rows = ((x.letter, moment, x.id, x.code, x.message) for x, moment in zip(listed, times, strict=True))
        print_table(("letter", "time", "id", "code", "message"), rows)
    else:
        print("No dead letters.")
    if resend:
        sendable = {letter.letter for letter in listed if not letter.unsendable}
        sent = topic.resend(cluster, (m for letter, m in topic.read_letters(cluster) if letter.letter in sendable))
        print(f"sent {sent:,} distinct request{'s' * (sent != 1)} again", file=sys.stderr)
        for letter in listed:
            if letter.unsendable:
                print(f"{letter.letter} was not sent: {letter.unsendable}", file=sys.stderr)
        raise Exit(len(sendable) < len(listed))
