"""The names that columns usually have, compared without case, spaces or punctuation."""

import re

from tgplug.io.parse.table import ReadOptions

TIME = frozenset(
    "t ts time timestamp timestamps date datetime unixtime unixtimestamp epoch when "  # noqa: SIM905
    "eventtime eventdate eventts eventtimestamp created createdat createdutc occurredat sentat "
    "unixreviewtime".split()
)
DATE_PARTS = [
    {part, *(word + part for word in TIME), *(part + word for word in TIME)}
    for part in ("year", "month", "day", "hour", "minute", "second")
]
_TYPE = r"(?i:: ?(token|float|double|u?int|long|str|string|text|date|time|num)\w*$)"
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "at", "utc", "day", "year"})
_NO_FEATURE_WORDS = re.compile("class|category|id|idx|index|row|line|key|unnamed|split|fold|mask")
_NO_FEATURE_NAMES = re.compile(
    "y|target|(ground)?truth|outcome|(is)?fraud|extroll|no|nr|n|(row)?num(ber)?|seq(uence)?|counter"
    "|(row|e|event|edge)id|level0|.*label.*|"
)
_OUTCOME = "fraud(ulent)?|laundering|sar|spam|churn(ed)?|anomaly|attack|malicious|illicit|banned"
_OUTCOME += "|flagged|chargeback|defaulted"
_PLACE = "bank|account|branch|store|shop|merchant|terminal|device|station|port|country|region|city"


def _ids(words: str) -> frozenset[str]:
    endings = ("", "id", "ids", "idx", "name", "node", "nodeid", "user", "userid", "address", "ip")
    return frozenset(word + ending for word in words.split() for ending in endings)


SOURCE = _ids("src source from sender head origin caller payer follower u node1 user1 usera")
SOURCE |= {"idorigh"}  # As Zeek calls it.
DESTINATION = _ids(
    "dst dest destination target tgt to receiver recipient tail callee payee followee i v "
    "node2 user2 userb"
) | {"idresph"}
USER = _ids("user u customer visitor reviewer author member client account buyer student")
ITEM = _ids(
    "item product business movie page article track song artist video book game hashtag tag "
    "subreddit asin parentasin sku venue poi ad post course"
) | {"iid"}
# These two count only as a pair, since a mail has a subject too.
SUBJECT = _ids("subject subj s")
OBJECT = _ids("object obj o")
ONE_KIND = SOURCE | DESTINATION | SUBJECT | OBJECT
EDGE_TYPE = _ids("edgetype etype relation relationtype rel predicate")


def key(name: object) -> str:
    """`name` without case, punctuation a unit in brackets or a type after a colon."""
    return re.sub(rf"\(.*\)|\[.*\]|{_TYPE}|[\W_]", "", str(name)).casefold()


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def hints_at_time(name: str) -> bool:
    return key(name) in TIME or bool(_TIME_WORDS.intersection(words(name)))


def hints_at_id(name: str) -> bool:
    """Whether whole numbers under this name may be ids, as under "orderid" or "To Bank"."""
    ending = r"(?<!pa)(?<!val)(?<!^[abm])(?<!r)id$|(er|tor)id$|code$|^(session|invoice|zip|phone)$"
    last_word = re.fullmatch(f"no|nr|number|token|{_PLACE}", words(name)[-1])
    return bool(last_word or re.search(ending, key(name)))


def hints_at_label(name: str) -> bool:
    """Whether this may name a verdict on the event, as "Is Laundering" does."""
    return words(name)[0] == "is" or bool(re.fullmatch(_OUTCOME, words(name)[-1]))


def is_feature(name: str) -> bool:
    """Whether the name alone says so, even over values that happen to count the rows."""
    usual = r"(w|weight|rating|stars|score|amount|price|value|f|x|feat|feature|msg)\d*"
    return bool(re.fullmatch(usual, key(name)))


def may_be_feature(name: str) -> bool:
    """False for the name of a label, a row counter, an id or a time."""
    return not (
        _NO_FEATURE_NAMES.fullmatch(key(name))
        or key(name) in USER | ITEM | SOURCE | DESTINATION | TIME
        or any(map(_NO_FEATURE_WORDS.fullmatch, words(name)))
        or words(name)[-1] in ("timestamp", "ts", "date", "at", "utc")
    )


def is_header(row: list[str], options: ReadOptions) -> bool:
    """Whether these cells name at least two of the source, the destination and the time."""
    keys = {key(cell) for cell in row[:1000]}
    given = (options.src, options.dst, options.time)
    own = [{key(name)} if isinstance(name, str) and not name.isdigit() else set() for name in given]
    usual = (SOURCE | USER, DESTINATION | ITEM, TIME)
    return sum(bool(keys & (a | b)) for a, b in zip(own, usual, strict=True)) >= 2
