"""Starting whole commands on a fake card, and recording and replaying them for `kvbudget fit`."""

CARD_VARIABLE = "KVBUDGET_FAKE_CARD"
