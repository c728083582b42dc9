"""Read a display as a browser would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """What a browser would make of a value's HTML."""

    def __init__(self, value):
        super().__init__()
        self.source, self.text, self.tags, self.attributes = value._repr_html_(), "", set(), []
        self.rows = []  # For each row of a table, its text and its tooltips.
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.append(dict(attributes))
        if tag == "tr":
            self.rows.append(([], []))
        elif self.rows and (title := dict(attributes).get("title")):
            self.rows[-1][1].append(title)

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1][0].append(data)


def both(value):
    """The text of both displays."""
    return repr(value), Page(value).text
