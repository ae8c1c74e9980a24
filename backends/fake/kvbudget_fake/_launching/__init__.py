"""Starting whole commands, and every process that they start, on one fake machine."""

CARD_VARIABLE = "KVBUDGET_FAKE_CARD"
