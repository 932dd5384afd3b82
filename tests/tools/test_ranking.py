import json

import pytest

from turnwire import v1 as pb
from turnwire_server.tools.ranking import index_of

NESTED = {"properties": {"to": {"anyOf": [{"enum": ["warehouse"]}, {"items": {"description": "A postcode"}}]}}}
TOOLS = [
    pb.ToolDefinition(name="getHTTPStatus", description="Checks a site."),
    pb.ToolDefinition(name="orders.refund", description="Gives the money for an order back."),
    pb.ToolDefinition(name="ship", description="Sends an order to the café.", input_schema_json=json.dumps(NESTED)),
    pb.ToolDefinition(name="ko_refund", description="주문을 취소하고 돈을 환불합니다."),
    pb.ToolDefinition(name="ko_weather", description="도시의 날씨를 조회합니다."),
    pb.ToolDefinition(name="zh_refund", description="取消订单并退款给客户"),
    pb.ToolDefinition(name="zh_weather", description="查询城市的天气预报"),
    pb.ToolDefinition(name="ja_mail", description="お客様にメールを送信します"),
    pb.ToolDefinition(name="+"),
]


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("http statuses", "getHTTPStatus"),
        ("Refunding my orders", "orders.refund"),
        ("warehouse", "ship"),
        ("postcodes", "ship"),
        ("CAFE", "ship"),
        ("환불해 주세요", "ko_refund"),
        ("돈", "ko_refund"),
        ("서울 날씨는 어때요?", "ko_weather"),
        ("我想退款", "zh_refund"),
        ("北京明天的天气怎么样。", "zh_weather"),
        ("メール送信", "ja_mail"),
        (" + ", "+"),
        ('description: "money" NOT back* NEAR(^a -b) {', "orders.refund"),
    ],
)
def test_the_right_tool_comes_first(query, first):
    assert index_of(TOOLS).best(query, 5)[0] == first


@pytest.mark.parametrize("query", ["", '"', "*", "AND OR", "\0", "— ‽", "properties", "z " * 500 + "money"])
def test_a_query_is_never_syntax(query):
    assert index_of(TOOLS).best(query, 5) == []


def test_words_that_every_tool_has_count_only_if_no_others_match():
    index = index_of([pb.ToolDefinition(name=f"record_{number}") for number in range(200)])
    assert (index.best("the record 7", 5), len(index.best("the record", 5))) == (["record_7"], 5)


def test_equal_tools_share_an_index():
    assert index_of(TOOLS) is index_of(pb.Toolset(tools=TOOLS).tools) is not index_of(TOOLS[1:])
