"""The proposal of features for a surveyed log, as the source of an algorithm."""

import re
from collections.abc import Sequence

from rankstream.offline.data.column_types import is_id_name
from rankstream.offline.scaffold.joins import lists_the_same, tables_of
from rankstream.offline.scaffold.names import Names, literal
from rankstream.offline.scaffold.structs import Input, Structs
from rankstream.offline.scaffold.survey import Field, Survey, TableSurvey

_WHO = re.compile(r"(user|session|visitor|customer|member)[\W_]*(id)?", re.IGNORECASE)
_QUERY = re.compile(
    r"q|(search[\W_]*|user[\W_]*)?(query|keywords?)([\W_]*(text|string))?|search([\W_]*(terms?|text|phrase))?",
    re.IGNORECASE,
)
_WORD = re.compile(r"(^|\s)[^\W\d_]{2,}(\W|$)")
_TITLE_WORDS = 15
_TEXT_WORDS = 2.5
"""A string with more words than this, on average, is text and no category."""
_MOST_CATEGORIES = 200
"""Of a table's column. A rarer attribute says more through its matches."""
_BUILT_INS = """
    bm25 cosine_similarity fuzzy_match length match_count match_share mean normalised_in_request phrase_match
    prefix_match query_key smoothed_rate terms tokens
"""
_DOCSTRING = "Proposed by `rankstream init`. Edit it, and judge each change with `rankstream backtest`."
_GAP = '''def add_gap(name: str, value: Node, others: Node) -> None:
    """Adds a feature: how far the value is above the mean of the others."""
    graph.numerical(value, mean(others), name=name, vectorized=True)(lambda own, usual: own - usual)'''


class Proposal:
    """The features that are proposed for one survey."""

    def __init__(self, found: Survey) -> None:
        self.notes = list(found.notes)
        self._found = found
        self._variables, self._features = Names(), Names(())
        self._lines: list[str] = []
        self._off: list[str] = []
        self._structs = Structs(self._variables, self.notes)
        self._structs.add("Context", "Struct", found.shared, "graph.shared")
        self._structs.add("Candidate", "Action", found.action, "graph.action")
        self._inputs = self._structs.inputs
        self._id = next(given for given in self._inputs if given.code == "graph.action.id")
        self._declared: dict[str, str] = {}
        self._rows: dict[tuple[str, str], str] = {}
        self._columns: list[Input] = []
        self._joined: dict[str, list[TableSurvey]] = {}

        self._section("The request's own fields.")
        for given in self._inputs:
            if given is not self._id:
                self._plain(given, in_table=False)
        for given in self._inputs:
            if given.field.shape in ("label", "number") and given.field.values:
                self._look_up(given)
        self._rates()
        self._histories()
        self._texts()
        for given in filter(_is_query, self._inputs):
            self._search(given)
        for table in found.tables:
            if table.name not in self._declared:
                self.notes.append(f"table {table.name} is left out: no field holds its keys")
        if sum(line.startswith("graph.") for line in self._lines) == len(self._off):
            self._off = []

    @property
    def has_features(self) -> bool:
        """Whether any field gave a feature."""
        return any(line.startswith("graph.") for line in self._lines)

    def source(self, name: str) -> str:
        """The source of the algorithm, under this name."""
        found, lines = self._found, self._lines
        lines = [
            line for line, after in zip(lines, [*lines[1:], "\n#"], strict=True) if not line[:2] == after[:2] == "\n#"
        ]
        graph = "graph = FeatureGraph(shared=Context, action=Candidate)\n" + "\n".join(lines)
        blocks = [*self._structs.classes, *[_GAP] * ("\nadd_gap(" in graph), graph]
        # A loss that compares a request's actions needs more than one of them.
        loss = "QueryRMSE" if found.rows >= 2 * found.examples else "RMSE" if found.graded else "Logloss"
        settings = [literal(name), 'version="1"', "features=graph", f'model=CatBoost("{loss}", learning_rate=0.05)']
        if self._off:
            switches = ", ".join(f"{literal(feature)}: False" for feature in self._off)
            settings.append("# A table's text slows training and scoring; `backtest --try` shows whether it pays.")
            settings.append(f'hyperparameters={{"features": {{{switches}}}}}')
        arguments = "".join(f"    {setting}{'' if setting[0] == '#' else ','}\n" for setting in settings)
        body = "\n\n\n".join(blocks) + f"\n\nalgorithm = Algorithm(\n{arguments})\n"

        def imports(module: str, names: str) -> str:
            used = [name for name in names.split() if re.search(rf"(?<![\w.\"]){name}[(,)\]:]", body)]
            line = f"from {module} import {', '.join(used)}\n"
            if len(line) > 120:
                return f"from {module} import (\n" + "".join(f"    {name},\n" for name in used) + ")\n"
            return line if used else ""

        head = imports("msgspec", "field") and "from msgspec import field\n\n"
        head += imports("rankstream", "Action Algorithm CatBoost Count Embedding FeatureGraph Node Struct Sum")
        head += imports("rankstream.features", _BUILT_INS)
        return f'"""{_DOCSTRING}"""\n\n{head}\n\n{body}'

    def _section(self, comment: str) -> None:
        self._lines.append(f"\n# {comment}")

    def _add(self, kind: str, parts: Sequence[str], code: str) -> str:
        name = self._features.new(*parts)
        self._lines.append(f"graph.{kind}({literal(name)}, {code})")
        return name

    def _assign(self, parts: Sequence[str], code: str) -> str:
        name = self._variables.new(*parts)
        self._lines.append(f"{name} = {code}")
        return name

    def _plain(self, given: Input, in_table: bool) -> None:
        found, shape = given.field, given.field.shape
        total = (self._found.action if given.per_action else self._found.shared).present
        is_label = shape == "label" or (found.types == {int} and is_id_name(given.name))
        if not found.varies and (in_table or found.present == total):
            self.notes.append(f"{given.title} is no feature: it is always the same")
        elif _is_query(given) and not in_table:
            return  # Its matches say more than its words, which would make training slow.
        elif is_label and _is_text(found):
            name = self._add("text", [given.title], f"tokens({given.code})")
            self._off += [name] * in_table
        elif is_label:
            usable = found.repeats and not _WHO.fullmatch(given.name)
            if usable and not (in_table and len(found.values) > _MOST_CATEGORIES):
                self._add("categorical", [given.title], given.code)
            elif not in_table:
                self.notes.append(f"{given.title} is no feature: it names a visitor, or its values hardly repeat")
        elif shape in ("number", "boolean"):
            self._add("numerical", [given.title], given.code)
        elif shape == "vector":
            self._add("embedding", [given.title], f"{given.code}, size={min(found.lengths)}")
        elif shape == "numbers":
            self._add("numerical", [given.title, "mean"], f"mean({given.code})")
        else:
            self._add("numerical", [given.title, "count"], f"length({given.code})")

    def _look_up(self, given: Input) -> None:
        self._joined[given.code] = tables_of(given, self._inputs, self._found.tables)
        for table in self._joined[given.code]:
            self._section(f"Table {table.name}, by {given.title}.")
            title = "" if given is self._id else given.title
            row = self._assign([title, table.name, "row"], f"{self._declare(table)}[{given.code}]")
            self._rows[given.code, table.name] = row
            for column, found in usable_columns(table).items():
                column_input = Input(
                    column, f"{title}_{column}".lstrip("_"), f"{row}[{literal(column)}]", found, given.per_action
                )
                self._columns.append(column_input)
                self._plain(column_input, in_table=True)

    def _declare(self, table: TableSurvey) -> str:
        if table.name not in self._declared:
            columns = "".join(
                f"        {literal(n)}: {column_type(found)},\n" for n, found in usable_columns(table).items()
            )
            code = f"graph.table(\n    {literal(table.name)},\n    {{\n{columns}    }},\n)"
            self._declared[table.name] = self._assign([table.name], code)
        return self._declared[table.name]

    def _rates(self) -> None:
        found = self._found
        events = [event for event, _ in found.events.most_common(4) if event.casefold() != "impression"][:3]
        if not (events and self._id.field.repeats):
            return
        self._section("How each action has fared. A training example sees only what came before it.")
        columns = Names(("shown", "key"))
        totals = {columns.new(event): (event, "Count", float(found.events[event]), "rate") for event in events}
        graded = (event for event in events if event in found.graded)
        totals |= {columns.new(event, "sum"): (event, "Sum", found.totals[event], "value") for event in graded}
        counts = "".join(f", {column}={kind}({literal(event)})" for column, (event, kind, *_) in totals.items())
        name = Names(table.name for table in found.tables).new("reception")
        table = self._assign([name], f"graph.log_table({literal(name)}, key=graph.action.id, shown=Count(){counts})")
        row = self._assign(["so_far"], f"{table}[graph.action.id]")
        for column, (event, _, total, title) in totals.items():
            prior = f"prior={total / found.rows:.2g}, weight=10"
            rate = self._add("numerical", [event, title], f'smoothed_rate({row}["{column}"], {row}["shown"], {prior})')
            self._add("numerical", [rate, "in_request"], f'normalised_in_request(graph["{rate}"], method="zscore")')

    def _histories(self) -> None:
        known = set(self._id.field.values).union(*(table.keys for table in self._joined.get(self._id.code, ())))
        candidates = [given for given in (*self._inputs, *self._columns) if given.per_action and given is not self._id]
        for history in (given for given in self._inputs if given.field.shape == "labels" and not given.per_action):
            self._section(f"The candidate beside {history.title}.")
            if lists_the_same(history, self._id, known):
                self._add("numerical", [history.title, "matches"], f"match_count(graph.action.id, {history.code})")
                for table in self._joined.get(self._id.code, ()):
                    self._compare(history, table)
                continue
            for given in candidates:
                if given.field.shape in ("label", "labels") and lists_the_same(history, given, set(given.field.values)):
                    self._add("numerical", [history.title, given.title], f"match_count({given.code}, {history.code})")

    def _compare(self, history: Input, table: TableSurvey) -> None:
        declared = self._declared[table.name]
        rows = self._assign([history.title, table.name], f"{declared}[{history.code}]")
        row = self._rows[self._id.code, table.name]
        for column, found in usable_columns(table).items():
            probe, others, parts = f"{row}[{literal(column)}]", f"{rows}[{literal(column)}]", [history.title, column]
            if found.shape == "vector":
                self._add("numerical", [*parts, "similarity"], f"cosine_similarity({probe}, mean({others}))")
            elif found.shape == "number" and found.varies and not is_id_name(column):
                name = literal(self._features.new(*parts, "gap"))
                self._lines.append(f"add_gap({name}, {probe}, {others})")
            elif is_attribute(found):
                self._add("numerical", [*parts, "share"], f"match_share({probe}, {others})")

    def _texts(self) -> None:
        texts = [given for given in (*self._inputs, *self._columns) if given.field.types == {str}]
        self._section("Words that the request and the candidate have in common.")
        for shared in (text for text in texts if not text.per_action and _is_text(text.field) and not _is_query(text)):
            for text in (text for text in texts if text.per_action and _is_text(text.field)):
                code = f"match_count(tokens({shared.code}), tokens({text.code}))"
                self._add("numerical", [shared.title, "in", text.title], code)

    def _search(self, query: Input) -> None:
        candidates = [given for given in (*self._inputs, *self._columns) if given.per_action and given is not self._id]
        texts = [given for given in candidates if _has_words(given.field)]
        language = literal("english") if any(_is_english(given.field) for given in (query, *texts)) else "None"
        self._section(f'How well each text matches {query.title}. A language, such as "german", turns on stemming.')
        language = self._assign(["language"], language)
        self._add("numerical", [query.title, "words"], f"length(terms({query.code}))")
        for text in texts:
            pair = f"{query.code}, {text.code}, language={language}"
            if text in self._columns:
                score = self._add("numerical", [text.title, "bm25"], f"bm25({pair})")
                self._add(
                    "numerical", [score, "in_request"], f'normalised_in_request(graph["{score}"], method="zscore")'
                )
            if text not in self._columns or (text.field.shape == "label" and text.field.words < _TITLE_WORDS):
                for kind in ("phrase", "prefix", "fuzzy"):
                    self._add("numerical", [text.title, kind], f"{kind}_match({pair})")
                self._add(
                    "numerical", [text.title, "covered"], f"fuzzy_match({text.code}, {query.code}, language={language})"
                )
        events = [event for event, _ in self._found.events.most_common(2) if event.casefold() != "impression"]
        if events and query.field.repeats:
            self._section("How each action has fared for this query before.")
            key = self._assign(["query_and_action"], f"(query_key({query.code}, language={language}), graph.action.id)")
            name = Names(table.name for table in self._found.tables).new(query.title, "reception")
            counts = f"key={key}, shown=Count(), earned=Count({literal(events[0])})"
            row = self._assign(["for_query"], f"graph.log_table({literal(name)}, {counts})[{key}]")
            prior = f"prior={self._found.events[events[0]] / self._found.rows:.2g}, weight=3"
            self._add(
                "numerical",
                [query.title, events[0], "rate"],
                f'smoothed_rate({row}["earned"], {row}["shown"], {prior})',
            )
            self._add("numerical", [query.title, "shown"], f'{row}["shown"]')


def _is_query(given: Input) -> bool:
    return not given.per_action and given.field.types == {str} and bool(_QUERY.fullmatch(given.name))


def _has_words(found: Field) -> bool:
    """Whether a field holds words that someone might search for, and not links or codes."""
    is_words = found.types == {str} or (found.shape == "labels" and str in found.item_types)
    worded = sum(count for value, count in found.values.items() if "://" not in value and _WORD.search(value))
    return is_words and found.varies and worded > found.counted / 2 and max(map(len, found.values)) > len("USD")


def _is_english(found: Field) -> bool:
    words = [word for value in found.values for word in value.lower().split()]
    return sum(word in ("the", "and", "of", "with", "for") for word in words) > 0.03 * len(words)


def _is_text(found: Field) -> bool:
    return found.words > _TEXT_WORDS and len(found.values) > 20


def is_attribute(found: Field) -> bool:
    """Whether rows share its values."""
    is_label = found.shape == "labels" or (found.shape in ("label", "number") and not _is_text(found))
    return is_label and found.varies and len(found.values) < found.counted


def usable_columns(table: TableSurvey) -> dict[str, Field]:
    """The columns that a table can declare."""
    return {name: found for name, found in table.columns.items() if found.shape not in ("struct", "unusable")}


def column_type(found: Field) -> str:
    """The source of a column's type."""
    if found.shape == "vector":
        return f"Embedding({min(found.lengths)})"
    types = {"number": "float", "boolean": "bool", "label": "str", "labels": "tuple[str, ...]"}
    return types.get(found.shape, "tuple[float, ...]")
