class Game:
    """Two turns. An easy row always pays 1, and a hard one pays by a checksum of the turns."""

    def reset(self, easy):
        self.easy, self.said = easy, ""
        return "Go."

    def step(self, text):
        is_last = bool(self.said)
        self.said += f"{text}."
        if not is_last:
            return "Again.", 0.0, False
        return "Done.", 1.0 if self.easy else sum(self.said.encode()) % 7 / 7, True
