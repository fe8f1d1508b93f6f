"""The standard's string formats. Any other format only annotates.

Each pattern matches only valid strings, but not all of them.
"""

_MONTH_AND_DAY = (
    "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
)
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"(({_YEAR})-({_MONTH_AND_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,20}){0,2}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,3}}"
_IN_PATH = "([a-zA-Z0-9._~!$&'()*+,;=@-]|%[0-9a-fA-F]{2})"
_AFTER_HOST = rf"(/({_IN_PATH}|:)*)*(\?({_IN_PATH}|[:/?])*)?(#({_IN_PATH}|[:/?])*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*://[a-zA-Z0-9.-]+(:[0-9]+)?{_AFTER_HOST}"
_REFERENCE = f"{_URI}|(/?{_IN_PATH}+)?{_AFTER_HOST}"
_POINTER = "(/([^/~]|~[01])*)*"
_EMAIL = r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_REGEX_ATOM = (
    r"[^\\^$*+?()\[\]{}|]|\\[dDwWsS\\^$.*+?()\[\]{}|]|\[\^?(a-z|A-Z|0-9|\\[dws]|[\w.@ ])+\]"
)
_REPEAT = r"([*+?]\??|\{[0-9]{1,3},?\})?"
_REGEX_PART = f"({_REGEX_ATOM}){_REPEAT}|[|^$]"

FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": "P([0-9]+[YMWD]|([0-9]+D)?T[0-9]+[HMS])",
        "email": _EMAIL,
        "idn-email": _EMAIL,
        "hostname": _HOST,
        "idn-hostname": _HOST,
        "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
        "ipv6": "([0-9a-fA-F]{1,4}:){7}[0-9a-fA-F]{1,4}",
        "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        "uri": _URI,
        "iri": _URI,
        "uri-reference": _REFERENCE,
        "iri-reference": _REFERENCE,
        "uri-template": r"([a-zA-Z0-9._~!$&()*+,;=@:/?#-]|\{[+#./;?&]?\w+(,\w+)*\*?\})*",
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
        "regex": rf"({_REGEX_PART}|\((\?:)?({_REGEX_PART})*\){_REPEAT})*",
    }.items()
}
# llguidance allows more of these, so their patterns above serve only for the names of properties.
# Its dates are not here, since they include the 29th of every February.
BUILT_IN = frozenset({"duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"})
