"""The names that columns usually have, compared without case, spaces or punctuation."""

import re

from tgplug.io.parse.table import ReadOptions

TIME = frozenset(
    "t ts time timestamp timestamps date datetime unixtime unixtimestamp epoch when "  # noqa: SIM905
    "eventtime eventdate eventts eventtimestamp created createdat createdutc occurredat sentat "
    "unixreviewtime".split()
)
_TYPE = r"(?i:: ?(token|float|double|u?int|long|str|string|text|date|time|num)\w*$)"
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "at", "utc", "day", "year"})
_NO_FEATURE_WORDS = frozenset(
    "label labels class category id idx index row line key unnamed split fold "  # noqa: SIM905
    "mask".split()
)
_NO_FEATURE_NAMES = frozenset(
    "y target truth groundtruth outcome fraud isfraud extroll no nr n num number seq "  # noqa: SIM905
    "sequence counter rownum rownumber rowid eid eventid edgeid level0".split()
)
_OUTCOME_WORDS = frozenset(
    "fraud fraudulent laundering sar spam churn churned anomaly attack malicious illicit "  # noqa: SIM905
    "banned flagged chargeback defaulted".split()
)
_PLACE_WORDS = frozenset(
    "bank account branch store shop merchant terminal device station port country region "  # noqa: SIM905
    "city".split()
)


def _ids(words: str) -> frozenset[str]:
    endings = ("", "id", "ids", "idx", "name", "node", "nodeid", "user", "userid", "address")
    return frozenset(word + ending for word in words.split() for ending in endings)


SOURCE = _ids("src source from sender head origin caller payer follower u node1 user1 usera")
DESTINATION = _ids(
    "dst dest destination target tgt to receiver recipient tail callee payee followee i v "
    "node2 user2 userb"
)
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
    last_words = {"no", "nr", "number", "token", *_PLACE_WORDS}
    return bool(re.search(ending, key(name))) or words(name)[-1] in last_words


def hints_at_label(name: str) -> bool:
    """Whether this may name a verdict on the event, as "Is Laundering" does."""
    return words(name)[0] == "is" or words(name)[-1] in _OUTCOME_WORDS


def date_part(part: str) -> set[str]:
    """The names of the column that holds `part` of a date, such as its "year"."""
    return {part} | {name for word in TIME for name in (word + part, part + word)}


def is_feature(name: str) -> bool:
    """Whether the name alone says so, even over values that happen to count the rows."""
    usual = r"(w|weight|rating|stars|score|amount|price|value|f|x|feat|feature|msg)\d*"
    return bool(re.fullmatch(usual, key(name)))


def may_be_feature(name: str) -> bool:
    """False for the name of a label, a row counter, an id or a time."""
    plain = key(name)
    return not (
        not plain
        or "label" in plain
        or plain in _NO_FEATURE_NAMES | USER | ITEM | SOURCE | DESTINATION | TIME
        or _NO_FEATURE_WORDS.intersection(words(name))
        or words(name)[-1] in ("timestamp", "ts", "date", "at", "utc")
    )


def is_header(row: list[str], options: ReadOptions) -> bool:
    """Whether these cells name at least two of the source, the destination and the time."""
    keys = {key(cell) for cell in row}
    roles = (
        (options.src, SOURCE | USER),
        (options.dst, DESTINATION | ITEM),
        (options.time, TIME),
    )
    named = sum(
        bool(keys & usual)
        or (isinstance(given, str) and not given.isdigit() and key(given) in keys)
        for given, usual in roles
    )
    return named >= 2
