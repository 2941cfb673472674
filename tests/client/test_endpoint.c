#include "base/math.h"
#include "client/core/endpoint.h"
#include "tests/support/check.h"

#include <netinet/in.h>

TEST(urls_are_taken_apart) {
    static const struct {
        const char *url, *name, *prefix;
        bool is_http;
        int family, port;
    } cases[] = {
        {"127.0.0.1:81", "127.0.0.1:81", "", false, AF_INET, 81},
        {"grpc://[::1]:82", "[::1]:82", "", false, AF_INET6, 82},
        {"http://127.0.0.1", "127.0.0.1", "", true, AF_INET, 80},
        {"http://127.0.0.1:83/v1/", "127.0.0.1:83", "", true, AF_INET, 83},
        {"http://127.0.0.1:84/team/v1", "127.0.0.1:84", "/team", true, AF_INET, 84},
        {"https://127.0.0.1/v1", "127.0.0.1", "", true, AF_INET, 443},
        {"grpcs://[::1]:85", "[::1]:85", "", false, AF_INET6, 85},
        {"unix:///tmp/a b", "/tmp/a b", "", false, AF_UNIX, 0},
        {"http+unix:here", "here", "", true, AF_UNIX, 0},
    };
    for (size_t i = 0; i < PD_COUNT(cases); i++) {
        check_context("%s", cases[i].url);
        pd_endpoint endpoint;
        CHECK_OK(pd_endpoint_resolve(cases[i].url, &endpoint, &check_error));
        CHECK_STR(endpoint.name, cases[i].name);
        CHECK_STR(endpoint.prefix, cases[i].prefix);
        CHECK_EQ(endpoint.is_http, cases[i].is_http);
        const struct sockaddr_storage *address = &endpoint.addresses[0].storage;
        CHECK_EQ(address->ss_family, cases[i].family);
        if (cases[i].port) CHECK_EQ(ntohs(((const struct sockaddr_in *)address)->sin_port), cases[i].port);
    }
}

TEST(bad_urls_are_refused_before_any_look_up) {
    static const char *const urls[] = {
        "",      "127.0.0.1",    "127.0.0.1:", "127.0.0.1:0",           "127.0.0.1:65536",
        ":80",   "[::1",         "[::1]80",    "ftp://127.0.0.1:21",    "http://u@127.0.0.1:80",
        "unix:", "127.0.0.1:8x", "http:///v1", "http://127.0.0.1/\r\n",
    };
    pd_endpoint endpoint;
    for (size_t i = 0; i < PD_COUNT(urls); i++) {
        check_context("%s", urls[i]);
        CHECK_EQ(pd_endpoint_resolve(urls[i], &endpoint, NULL), PD_INVALID);
    }
}
