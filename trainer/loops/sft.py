"""Supervised training on the data's own answers."""

from rlvlm.trainer.session.session import Session


def train(session: Session) -> None:
    for rows in session.batches():
        session.log(session.update(session.demonstrate(rows)))
