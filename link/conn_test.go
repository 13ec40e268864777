package link

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
)

// The end of a connection cancels its requests before the socket closes. If their errors got out, the peer would take
// them for answers, and not ask again.
func TestNoFrameFollowsTheEndOfAConnection(t *testing.T) {
	t.Parallel()
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ws, err := new(websocket.Upgrader).Upgrade(w, r, nil)
		if err != nil {
			return
		}
		c := newConn(ws, DefaultPing)
		defer c.hangUp("the test is over")
		c.fail(errLost)
		if err := c.send(failure(1, c.ctx.Err())); !errors.Is(err, errLost) {
			t.Errorf("sending gave %v", err)
		}
	}))
	defer web.Close()
	ws, _, err := websocket.DefaultDialer.Dial(strings.Replace(web.URL, "http", "ws", 1), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer ws.Close()
	if _, message, err := ws.ReadMessage(); !websocket.IsCloseError(err, websocket.CloseGoingAway) {
		t.Errorf("the peer got %q, %v", message, err)
	}
}
