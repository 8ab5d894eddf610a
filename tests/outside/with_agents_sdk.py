"""An agent on the OpenAI Agents SDK."""

from agents import (
    Agent,
    MaxTurnsExceeded,
    Runner,
    function_tool,
    set_default_openai_api,
)

from tests.agent_programs import data_url, score

set_default_openai_api("chat_completions")


async def agent(prompt, image):
    looked = []

    @function_tool
    def look(place: int) -> str:
        """Shows a place."""
        looked.append(place)
        return f"Place {place} is empty."

    parts = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"}]
    question = [{"role": "user", "content": [*parts, {"type": "input_text", "text": prompt}]}]
    player = Agent(name="Player", instructions="Be brief.", tools=[look])
    try:
        async for _ in Runner.run_streamed(player, question, max_turns=3).stream_events():
            pass
    except MaxTurnsExceeded:
        pass
    return score(str(looked))
