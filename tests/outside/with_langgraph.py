"""An agent on LangGraph, through LangChain's `create_agent`."""

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_openai import ChatOpenAI

from tests.agent_programs import image_part, score, screen, text_part, user


def look(place: int) -> list:
    """Shows a place."""
    return [text_part(f"Place {place}:"), image_part(screen(place))]


limit = ModelCallLimitMiddleware(run_limit=3)
graph = create_agent(ChatOpenAI(model="any"), [look], system_prompt="Be brief.", middleware=[limit])


def agent(prompt, image):
    messages = graph.invoke({"messages": [user(image, prompt)]})["messages"]
    return score(str([message.content for message in messages]))
