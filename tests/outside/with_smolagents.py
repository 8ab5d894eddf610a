"""An agent on smolagents, which writes its calls and their results back as text."""

from smolagents import OpenAIModel, ToolCallingAgent, tool

from tests.agent_programs import score


@tool
def look(place: int) -> str:
    """Shows a place.

    Args:
        place: Its number.
    """
    return f"Place {place} is empty."


def agent(prompt, images, model):
    player = ToolCallingAgent([look], OpenAIModel(model, tool_choice="auto"), verbosity_level=-1)
    return score(str(player.run(prompt, images=images, max_steps=2)))
